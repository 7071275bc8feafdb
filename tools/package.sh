# shellcheck shell=bash
# Builds the wheel. Sourced by ./dev.
#
# The wheel holds what install_programs writes, as lockstep/prefix. So the programs find each other,
# their libraries and their Python modules just as they do after `./dev install`.

wheel_targets=(//:lockstep //bin:lockstep-worker-cpu //bin:worker-chooser)

make_scratch() {
  scratch=$(mktemp -d)
  # Bazel makes its outputs read-only.
  trap 'chmod -R u+w "$scratch" && rm -rf "$scratch"' EXIT
}

# build_wheel FOLDER
build_wheel() {
  local backend
  backend=$(ensure hatchling tools/requirements-package.txt install_python_packages)
  bazel build "${wheel_targets[@]}"
  (
    make_scratch
    assemble_wheel_programs bazel-bin/bin "$scratch"
    LOCKSTEP_WHEEL_PROGRAMS=$scratch PYTHONPATH=$backend \
      "$LOCKSTEP_ENV/bin/python" -m hatchling build --target wheel --directory "$1"
  )
}

# assemble_for_pip FOLDER
# pip builds in a clone that it then deletes, or in a checkout that someone works in. So this starts
# no Bazel server, and keeps nothing but what it adds to the disk cache.
assemble_for_pip() {
  make_scratch
  bazel --batch --output_base="$scratch/bazel" build --disk_cache="${cache:?}/bazel-disk" \
    --experimental_convenience_symlinks=ignore "${wheel_targets[@]}"
  assemble_wheel_programs "$scratch/bazel/execroot/lockstep/bazel-out/k8-opt/bin/bin" "$1"
}

# assemble_wheel_programs BUILT FOLDER
# Writes FOLDER/prefix, and the wheel's platform tag to FOLDER/platform.
assemble_wheel_programs() {
  local prefix=$2/prefix
  local programs=("$1"/lockstep{,-coordinator,-worker})
  [[ -z $LOCKSTEP_CUDA_ROOT ]] || programs+=("$1"/{lockstep-worker-cpu,worker-chooser})
  install_programs "$prefix" "" "${programs[@]}"
  [[ -z $LOCKSTEP_CUDA_ROOT ]] || put_chooser_before_workers "$prefix"
  collect_licenses "$prefix"
  platform_tag "$prefix" >"$2/platform"
}

# put_chooser_before_workers PREFIX
put_chooser_before_workers() {
  mkdir "$1/libexec"
  mv "$1/bin/lockstep-worker" "$1/libexec/lockstep-worker-cuda"
  mv "$1/bin/lockstep-worker-cpu" "$1/libexec"
  mv "$1/bin/worker-chooser" "$1/bin/lockstep-worker"
  # NVIDIA's own wheels, which PyTorch also brings, lie beside the package in site-packages.
  local nvidia="\$ORIGIN/../../../nvidia"
  "$LOCKSTEP_ENV/bin/patchelf" --force-rpath \
    --set-rpath "\$ORIGIN/../lib/lockstep:$nvidia/cu13/lib:$nvidia/nccl/lib:$nvidia/cudnn/lib" \
    "$1/bin/lockstep-worker" "$1/libexec/lockstep-worker-cuda"
}

# platform_tag PREFIX
# Names the newest version of glibc that any file needs. That is Gloo's, so it depends on the
# release of Debian or Ubuntu that builds the wheel.
platform_tag() {
  local version
  version=$(find "$1" -type f -executable -exec "$LOCKSTEP_ENV/bin/x86_64-conda-linux-gnu-readelf" --version-info {} + |
    sed -n 's/GLIBC_ABI_DT_RELR/GLIBC_2.36/; s/.*Name: GLIBC_2\.\([0-9]*\).*/\1/p' | sort -n | tail -n 1)
  echo "manylinux_2_${version:?}_x86_64"
}

# unpack_debian_licenses FOLDER PACKAGE_LIST
unpack_debian_licenses() {
  local packages file
  mapfile -t packages < <(grep -v '^#' "$2")
  extract_debian_packages "$1/apt" "${packages[@]}" || return
  for file in "$1"/apt/root/usr/share/doc/*/copyright; do
    install -D -m 644 "$file" "$1/texts/${file#*/usr/share/doc/}" || return
  done
  for file in "$1"/apt/*.deb; do
    dpkg-deb --show --showformat="\${Package} \${Version}\n" "$file" || return
  done >"$1/versions"
  rm -r "$1/apt"
}

# collect_licenses PREFIX
collect_licenses() {
  local folder=$1/share/lockstep/licenses debian
  mkdir -p "$folder"
  cp --recursive "$LOCKSTEP_ENV/share/licenses/gcc-libs" "$folder"
  {
    printf 'The libraries in this wheel. The folders here hold their licences.\n\nFrom conda-forge:\n'
    "$LOCKSTEP_ENV/bin/python" tools/wheel_licenses.py "$LOCKSTEP_ENV" "$1/lib/lockstep" "$folder"
    if [[ $LOCKSTEP_GLOO == "$cache"/* ]]; then
      debian=$(ensure gloo-licenses tools/debian-packages.txt unpack_debian_licenses)
      cp --recursive "$debian"/texts/* "$folder"
      printf '\nFrom the packages of Debian or Ubuntu:\n'
      cat "$debian/versions"
    else
      printf '\nGloo and its libraries are from a prefix that the builder chose.\n'
    fi
    [[ -z $LOCKSTEP_CUDA_ROOT ]] ||
      printf '\nCompiled into lockstep-worker-cuda:\n%s\n%s\n' "cuDNN's C++ front end: MIT" \
        "CUDA's static runtime: NVIDIA's licence agreement for the CUDA Toolkit"
  } >"$folder/NOTICE"
}

# package_test PYTEST_ARGUMENTS...
package_test() {
  local python
  python=$(torch_python)
  make_scratch
  build_wheel "$scratch/wheel"
  LOCKSTEP_WHEELS=$scratch/wheel LOCKSTEP_TORCH_PYTHON=$python LOCKSTEP_CACHE=$cache \
    run_pytest "$LOCKSTEP_ENV/bin/python" tests/package --basetemp "$scratch/tests" "$@"
}
