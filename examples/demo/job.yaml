# A small GPT learns the first book of Newton's Opticks, in fp16, on 2 x 2 workers.
model:
  from: model # A config.json and no weights, so they start random.
data:
  train: [opticks.txt, garbled.txt] # The second file is a bad batch.
  tokenizer: bytes
  shuffle: false
  sequence_length: 64
batch: {global: 16}
steps: 600
precision: fp16
device: cpu
# Far too high on purpose: the first steps really overflow, until the scale has come down.
loss_scale: {initial: 134217728, growth_interval: 150}
optimizer: {lr: 3.0e-3, min_lr: 3.0e-4, warmup_steps: 20}
parallel: {tensor: 2, data: 2}
checkpoint: {every_steps: 100}
guard: {action: protect}
inject: [{step: 350, value: glitch}] # Rank 0 gets one gradient wrong, once.
