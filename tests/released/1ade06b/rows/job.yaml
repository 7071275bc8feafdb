# The release trained this for 4 steps, into run/. history.jsonl is from a copy that it took on to 8.
model: {from: model}
data: {train: rows.jsonl, validation: [a.jsonl, b.jsonl], sequence_length: 16}
batch: {global: 4}
steps: 4
precision: fp32
optimizer: {lr: 1.0e-2, schedule: constant}
