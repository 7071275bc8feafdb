# The words that the job's keys take as values. The test sets each in the gpt2 reference job.
device: [auto, cpu, cuda]
precision: [fp16, bf16, fp32]
gradient_dtype: [fp32, model]
loss_scale.policy: [auto, dynamic, megatron, deepspeed, static]
optimizer.schedule: [cosine, constant]
batch.micro: [auto]
threads: [auto]
inject:
  - "[{step: 1, rank: 0, value: inf}]"
  - "[{step: 1, rank: 0, value: nan}]"
  - "[{step: 1, rank: 0, value: flip}]"
