# shellcheck shell=bash
# Copies programs with their libraries, so that they need no checkout. Sourced by ./dev.

# install_programs PREFIX CUDA_ROOT PROGRAM...
# The system's C library is not copied, and nor are NVIDIA's libraries. The programs find those in
# CUDA_ROOT and in cuDNN's folder, or on the loader's path if CUDA_ROOT is empty.
install_programs() {
  local prefix=$1 cuda=$2 program library patchelf=$LOCKSTEP_ENV/bin/patchelf
  local libraries=$prefix/lib/lockstep search="\$ORIGIN/../lib/lockstep"
  local strip=$LOCKSTEP_ENV/bin/x86_64-conda-linux-gnu-strip
  shift 2
  [[ -z $cuda ]] || search+=:$cuda/targets/x86_64-linux/lib:$cuda/lib:$cuda/lib64:$LOCKSTEP_CUDNN/lib
  mkdir -p "$prefix/bin" "$libraries"
  for program in "$@"; do ldd "$program"; done |
    sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u | while read -r library; do
    [[ $library == "$LOCKSTEP_ENV"/* || $library == "$LOCKSTEP_GLOO"/* ]] || continue
    install -m 755 --strip --strip-program="$strip" "$library" "$libraries"
    "$patchelf" --set-rpath "\$ORIGIN" "$libraries/${library##*/}"
  done
  for program in "$@"; do
    install -m 755 "$program" "$prefix/bin"
    "$patchelf" --force-rpath --set-rpath "$search" "$prefix/bin/${program##*/}"
  done
  install_python_package "$prefix"
}

# install_python_package PREFIX
# `lockstep` gives this folder to whichever Python it runs, so LOCKSTEP_PYTHON needs no copy of it.
install_python_package() {
  local folder=$1/share/lockstep/python file
  rm -rf "$folder/lockstep" # An earlier version may have had other modules.
  find python/lockstep -name '*.py' | while read -r file; do
    install -D -m 644 "$file" "$folder/${file#python/}"
  done
}

# assemble_gpu_check FOLDER CUDA_ROOT
# Fills FOLDER with all that the GPU check needs, except CUDA, cuDNN, NCCL and PyTorch.
assemble_gpu_check() {
  install_programs "$1" "$2" bazel-bin/bin/lockstep{,-coordinator,-worker} \
    bazel-bin/{bench/optimizer-passes,bench/step-profile,kernels/cpu/ops_test,tests/cuda/gpu-ops-test}
  mv "$1/bin/ops_test" "$1/bin/cpu-ops-test"
  cp tools/gpu-check "$1"
  cp --recursive --parents bench/{__init__.py,gpu_check,scaler_step.py,torch_{models,step}.py,gpt2-124m,qwen2.5-*} \
    examples/demo/model tests/{__init__.py,reference_case.py,reference/{gemma3,gpt2,llama,lora,qwen3,words.txt}} "$1"
}
