# The CUDA toolkit that `LOCKSTEP_CUDA=on` fetches where the machine has none.
name: lockstep-cuda
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=13.0
  - cuda-cudart-dev=13.0.96
  - cuda-nvcc-impl=13.0.88
  - libcublas-dev=13.1.0.3
  - nccl=2.29.3.1=h8340e53_0
