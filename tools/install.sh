# shellcheck shell=bash
# Copies programs with their libraries, so that they need no checkout. Sourced by ./dev.

# install_programs PREFIX CUDA_ROOT PROGRAM...
# The C library stays the system's, and NVIDIA's stay in CUDA_ROOT and in cuDNN's folder, or on the loader's path.
install_programs() {
  local prefix=$1 cuda=$2 program library patchelf=$LOCKSTEP_ENV/bin/patchelf
  local libraries=$prefix/lib/lockstep search="\$ORIGIN/../lib/lockstep"
  shift 2
  [[ -z $cuda ]] || search+=:$cuda/targets/x86_64-linux/lib:$cuda/lib:$cuda/lib64:$LOCKSTEP_CUDNN/lib
  mkdir -p "$prefix/bin" "$libraries"
  for program in "$@"; do ldd "$program"; done |
    sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u | while read -r library; do
    [[ $library == "$LOCKSTEP_ENV"/* || $library == "$LOCKSTEP_GLOO"/* ]] || continue
    install -m 755 "$library" "$libraries"
    "$patchelf" --set-rpath "\$ORIGIN" "$libraries/${library##*/}"
  done
  for program in "$@"; do
    install -m 755 "$program" "$prefix/bin"
    "$patchelf" --force-rpath --set-rpath "$search" "$prefix/bin/${program##*/}"
  done
}

# assemble_gpu_check FOLDER CUDA_ROOT: all that the check needs but CUDA, cuDNN, NCCL and PyTorch.
assemble_gpu_check() {
  install_programs "$1" "$2" bazel-bin/bin/lockstep{,-coordinator,-worker} \
    bazel-bin/{bench/optimizer-passes,bench/step-profile,kernels/cpu/ops_test,tests/cuda/gpu-ops-test}
  mv "$1/bin/ops_test" "$1/bin/cpu-ops-test"
  cp tools/gpu-check "$1"
  cp --recursive --parents bench/{__init__.py,gpu_check,torch_{models,step}.py,gpt2-124m,qwen2.5-*} \
    examples/demo/model tests/{__init__.py,reference_case.py,reference/{gpt2,llama,words.txt}} "$1"
}
