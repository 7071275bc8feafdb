# Every key of the job file, each with a value that is not its default.
model: {from: ../../reference/gpt2/model}
data:
  train: [../../reference/words.txt]
  validation: [../../reference/words.txt]
  sequence_length: 16
  shuffle: false
batch: {global: 4, micro: 1}
steps: 1000000
seed: 7
device: cpu
precision: fp16
gradient_dtype: model
loss_scale:
  policy: deepspeed
  initial: 512
  growth_factor: 4
  backoff_factor: 0.25
  growth_interval: 300
  hysteresis: 3
  min: 2
  max: 8192
  halt_after: 20
optimizer:
  lr: 0.002
  min_lr: 0.0002
  schedule: constant
  warmup_steps: 2
  betas: [0.8, 0.9]
  eps: 0.0001
  weight_decay: 0.01
  clip_norm: 1.5
parallel: {tensor: 2, pipeline: 2, data: 2, zero: 1, recompute: true}
threads: 1
checkpoint: {every_steps: 50, keep: 2, dir: replaced-by-the-test, copy: true}
faults:
  heartbeat_timeout: 60s
  step_timeout: 300s
  coordinator_outage: 120s
  grace_period: 20s
  max_restarts: 5
inject: [{step: 2, rank: 1, value: nan, tensor: transformer.h.0.mlp.c_fc.weight}]
audit: {every_steps: 4}
validation: {every_steps: 3, batches: 1}
