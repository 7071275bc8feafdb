# shellcheck shell=bash
# Creates the toolchain and the libraries on first use, without root and outside the checkout.
# Each folder is named by the hash of what defines it, so clones share it and a changed pin
# gets a new one. Sourced by ./dev, from the top of the checkout.

cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}

die() {
  echo "dev: $*" >&2
  exit 1
}

# ensure NAME PIN_FILE CREATE: prints a folder that `CREATE FOLDER PIN_FILE` has filled.
# CREATE runs once, under a lock. `set -e` does not hold inside it, so it must return its failures.
ensure() {
  local folder
  folder=$cache/$1-$(sha256sum <"$2" | cut -c1-12)
  mkdir -p "$cache"
  (
    flock 9
    if [[ ! -e $folder/.complete ]]; then
      echo "dev: setting up $folder" >&2
      rm -rf "$folder"
      "$3" "$folder" "$PWD/$2" >&2 || die "could not set up $1 from $2"
      touch "$folder/.complete"
    fi
  ) 9>"$folder.lock" || exit 1
  echo "$folder"
}

# extract_debian_packages FOLDER PACKAGE...: puts the packages' files in FOLDER/root.
# apt keeps its state in FOLDER too, so this needs no root and installs nothing on the system.
extract_debian_packages() {
  local package
  local apt=(apt-get -qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/cache"
    -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1)
  mkdir -p "$1/lists/partial" "$1/cache/archives/partial"
  "${apt[@]}" update && (cd "$1" && "${apt[@]}" download "${@:2}") || return
  for package in "$1"/*.deb; do dpkg -x "$package" "$1/root" || return; done
}

# Makes a prefix with include/, bin/ and lib/ from the Debian packages that a file lists.
unpack_debian_packages() {
  command -v apt-get >/dev/null ||
    die "needs apt-get to fetch $2. Elsewhere, set LOCKSTEP_GLOO to a prefix that holds Gloo"
  local packages
  mapfile -t packages < <(grep -v '^#' "$2")
  mkdir -p "$1/lib"
  extract_debian_packages "$1/apt" "${packages[@]}" || return
  find "$1/apt/root/usr" -maxdepth 1 \( -name include -o -name bin \) -exec mv {} "$1" \;
  find "$1/apt/root" -name 'lib*.so*' -exec cp -P {} "$1/lib" \;
  rm -r "$1/apt"
}

# Fetches micromamba with py-rattler, a conda client that pip can install. Debian's python3 comes
# without pip and venv, so there pip runs straight from the wheel in Debian's package.
fetch_micromamba() {
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "needs python3, version 3.10 or later, or else micromamba, mamba or conda, on PATH"
  local work=$1/work pip=(-m pip)
  if ! python3 -m pip --version &>/dev/null; then
    command -v apt-get >/dev/null || die "needs pip for python3, or apt-get to fetch it"
    extract_debian_packages "$work/apt" python3-pip-whl || return
    pip=("$(find "$work/apt/root" -name 'pip-*.whl')/pip")
  fi
  PIP_ROOT_USER_ACTION=ignore python3 "${pip[@]}" install --quiet --no-cache-dir --no-deps \
    --target "$work/python" --requirement "$2" &&
    PYTHONPATH=$work/python python3 tools/fetch_micromamba.py "$work/prefix" "$work/downloads" &&
    cp "$work/prefix/bin/micromamba" "$1" && rm -r "$work"
}

# Prints the path of the machine's conda tool, or else of a micromamba in the cache.
conda_tool() {
  local folder
  command -v micromamba || command -v mamba || command -v conda || {
    folder=$(ensure micromamba tools/requirements-rattler.txt fetch_micromamba) && echo "$folder/micromamba"
  }
}

create_conda_environment() {
  local tool
  tool=$(conda_tool) || return
  MAMBA_ROOT_PREFIX=$cache/mamba "$tool" env create --quiet --yes --prefix "$1" --file "$2"
}

# Makes a folder for PYTHONPATH that holds exactly the packages that a requirements file lists.
install_python_packages() {
  "$LOCKSTEP_ENV/bin/python" -m venv "$1/pip" &&
    "$1/pip/bin/pip" install --quiet --no-deps --target "$1" --requirement "$2" && rm -r "$1/pip"
}

create_python_environment() {
  "$LOCKSTEP_ENV/bin/python" -m venv "$1" && "$1/bin/pip" install --quiet --requirement "$2"
}

# Makes the Python that `./dev install` ships for `lockstep prepare`. It holds only the interpreter,
# the standard library and the listed packages, and it still works after it is moved.
create_tokenizer_python() {
  local library=lib/python3.12
  local site=$1/$library/site-packages
  mkdir -p "$1/bin" "$site"
  cp --dereference "$LOCKSTEP_ENV/bin/python3" "$1/bin" &&
    cp --dereference "$LOCKSTEP_ENV"/lib/lib{z.so.1,bz2.so.1.0,lzma.so.5,stdc++.so.6,gcc_s.so.1} \
      "$LOCKSTEP_ENV"/lib/lib{ssl.so.3,crypto.so.3,ffi.so.8,expat.so.1,uuid.so.1} "$1/lib" || return
  tar -C "$LOCKSTEP_ENV" --exclude={site-packages,test,idlelib,tkinter,ensurepip,pydoc_data,'config-3*',__pycache__} -c "$library" |
    tar -C "$1" -x
  "$LOCKSTEP_ENV/bin/python" -m venv "$1/pip" &&
    "$1/pip/bin/pip" install --quiet --no-deps --no-compile --target "$site" --requirement "$2" &&
    rm -r "$1/pip" "${site:?}/bin" && remove_unused_package_files "$site" || return
  # `lockstep` writes no bytecode, and compiling at each start would triple the time to import. Copies
  # do not keep their files' times, so the bytecode must not depend on them.
  "$1/bin/python3" -m compileall -qq -j 0 --invalidation-mode unchecked-hash -s "$1" "$1/$library"
}

# remove_unused_package_files SITE_PACKAGES
# Removes tests, headers, Arrow's RPC, and transformers' PyTorch models. transformers
# reads all its models' sources at each start, so this also saves time.
remove_unused_package_files() {
  rm -r "$1"/pyarrow/{include,src,*flight*} &&
    find "$1"/{numpy,pyarrow} -name tests -prune -exec rm -r {} + &&
    find "$1/transformers/models" -regextype egrep \
      -regex '.*/(modeling|modular|image_processing|video_processing)_[^/]*' -not -path '*/auto/*' -delete
}

tokenizer_python() { ensure tokenizers tools/requirements-prepare.txt create_tokenizer_python; }

# Precompiles the header once for each set of compiler flags in .bazelrc. GCC picks the variant that
# matches a file's flags, and reads the header as text if none does.
precompile_headers() {
  local compile=("$LOCKSTEP_ENV/bin/x86_64-conda-linux-gnu-g++" -std=c++20 -DNDEBUG -fPIC -ffp-contract=off
    -D_GLIBCXX_CHRONO_IO_H -fno-canonical-system-headers -I. -isystem "$LOCKSTEP_ENV/include" -x c++-header "$2" -o)
  mkdir -p "$1/precompiled.h.gch"
  cp "$2" "$1"
  "${compile[@]}" "$1/precompiled.h.gch/opt" -O2 &
  "${compile[@]}" "$1/precompiled.h.gch/asan" -g1 -fno-omit-frame-pointer -fsanitize=address,undefined \
    -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute -fno-sanitize-recover=all &
  "${compile[@]}" "$1/precompiled.h.gch/tsan" -g1 -fsanitize=thread -U__SANITIZE_THREAD__ -D_GLIBCXX_TSAN=1 &
  "${compile[@]}" "$1/precompiled.h.gch/tests"
  wait
}

# Prints the folder of the CUDA toolkit that LOCKSTEP_CUDA asks for, or nothing.
find_cuda() {
  local wanted=${LOCKSTEP_CUDA:-auto} nvcc root
  case $wanted in
    off) return ;;
    /*) echo "$wanted" && return ;;
    auto | on | fetch) ;;
    *) die "LOCKSTEP_CUDA is $wanted. Use auto, on, fetch, off, or a toolkit's absolute path" ;;
  esac
  nvcc=$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)
  if [[ $wanted != fetch && -x $nvcc ]]; then
    root=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
    if [[ $("$nvcc" --version) == *"release 13."* && (-e $root/include/nccl.h || -e /usr/include/nccl.h) ]]; then
      echo "$root" && return
    fi
    echo "dev: passing over $root, which is not CUDA 13 with NCCL" >&2
  fi
  [[ $wanted == auto ]] || ensure cuda tools/environment-cuda.yml create_conda_environment
}

# cuDNN looks for its parts and for NVRTC beside itself, so all the libraries go in one folder.
unpack_cudnn() {
  "$LOCKSTEP_ENV/bin/python" -m venv "$1/pip" &&
    "$1/pip/bin/pip" install --quiet --no-deps --no-compile --target "$1/wheels" --requirement "$2" &&
    mv "$1"/wheels/nvidia/cudnn/{include,lib} "$1" &&
    mv "$1"/wheels/include/cudnn_* "$1"/wheels/nvidia/cu13/include/nvrtc.h "$1/include" &&
    mv "$1"/wheels/nvidia/cu13/lib/libnvrtc{.so.13,-builtins.so.13.0} "$1/lib" &&
    rm -r "$1/pip" "$1/wheels"
}

set_up_toolchain() {
  LOCKSTEP_ENV=$(ensure env tools/environment.yml create_conda_environment)
  LOCKSTEP_GLOO=${LOCKSTEP_GLOO:-$(ensure gloo tools/debian-packages.txt unpack_debian_packages)}
  LOCKSTEP_CUDA_ROOT=$(find_cuda)
  LOCKSTEP_CUDNN=${LOCKSTEP_CUDA_ROOT:+$(ensure cudnn tools/requirements-cudnn.txt unpack_cudnn)}
  local recipe
  recipe=$(declare -f precompile_headers | tr -d ' \n;' | sha256sum | cut -c1-6)
  LOCKSTEP_HEADERS=$(ensure "headers-${LOCKSTEP_ENV##*-}-$recipe" tools/precompiled.h precompile_headers)
  export LOCKSTEP_HEADERS LOCKSTEP_ENV LOCKSTEP_GLOO LOCKSTEP_CUDA_ROOT LOCKSTEP_CUDNN
}

# Prints the path of a Python that has PyTorch and transformers.
torch_python() {
  local folder
  folder=$(ensure torch tools/requirements-torch.txt create_python_environment) || exit 1
  echo "$folder/bin/python"
}

# Puts Kubernetes, Helm and Prometheus on PATH, with a Python that can talk to them.
set_up_deploy_tools() {
  local programs prometheus python
  programs=$(ensure deploy tools/environment-deploy.yml create_conda_environment)
  prometheus=$(ensure prometheus tools/debian-prometheus.txt unpack_debian_packages)
  python=$(ensure deploy-python tools/requirements-deploy.txt create_python_environment)
  PATH=$python/bin:$prometheus/bin:$programs/bin:$PATH
}

# Runs Bazel's own binary, because conda's `bazel` wrapper splits arguments at spaces. Bazel unpacks
# its helper programs under the output root, and they find their libraries only if that is inside
# the environment.
bazel() {
  local flags=()
  case ${1:-} in build | test | run | aquery) flags=("--disk_cache=$cache/bazel-disk") ;; esac
  JAVA_HOME=$LOCKSTEP_ENV/lib/jvm "$LOCKSTEP_ENV/bin/bazel-real" \
    --output_user_root="$LOCKSTEP_ENV/share/bazel" "${@:1:1}" "${flags[@]}" "${@:2}"
}
