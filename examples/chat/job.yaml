# SmolLM2 learns to answer as a ship's computer, from sixty chats.
model:
  from: HuggingFaceTB/SmolLM2-135M-Instruct # A name on the hub, or a folder.
data:
  train: chats.jsonl # Only the assistant's turns are trained on.
  validation_share: 0.1
  sequence_length: 256
batch: {global: 1} # A sample holds two or three whole chats.
epochs: 1
precision: fp32 # Use bf16 on a GPU, or on a CPU that has instructions for it.
optimizer: {lr: 1.0e-4, warmup_steps: 2, schedule: linear}
validation: {every_steps: 10}
