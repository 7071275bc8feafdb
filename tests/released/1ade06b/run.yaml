# How run/ was made: this reference case's job, with these settings.
case: llama
settings:
  - precision=fp16
  - "loss_scale={initial: 1024, policy: megatron}"
  - "parallel={tensor: 2, data: 2, zero: 1}"
  - "checkpoint={every_steps: 4, keep: 1}"
  - steps=6
