model: {from: /opt/lockstep/example/model}
data: {train: /opt/lockstep/example/opticks.txt, sequence_length: 64}
batch: {global: 16}
steps: 20000
device: cpu
threads: 1
precision: fp16
loss_scale: {growth_interval: 200}
parallel: {data: 2}
checkpoint: {dir: /shared/checkpoints}
