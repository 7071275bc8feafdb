# A coordinator alone, for a PyTorch job of your own, such as deploy/torchrun-job.yaml.
job:
  workload: external
  # Your program's ranks: there, 2 pods of 8.
  workers: 16
  guard: {action: protect}
