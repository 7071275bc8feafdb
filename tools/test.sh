# shellcheck shell=bash
# The stages of `./dev test`, and the files that each of the slow ones depends on. Sourced by ./dev.

# run_pytest PYTHON PYTEST_ARGUMENTS...
run_pytest() {
  local tokenizers xdist s3
  s3=$(ensure s3 tools/environment-s3.yml create_conda_environment)
  tokenizers=$(tokenizer_python)
  xdist=$(ensure xdist tools/requirements-xdist.txt install_python_packages)
  PYTHONPATH=$xdist LOCKSTEP_PYTHON=$tokenizers/bin/python3 LOCKSTEP_BIN=$(readlink -f bazel-bin/bin) \
    LOCKSTEP_S3_SERVER=$s3 AWS_EC2_METADATA_DISABLED=true "$1" -m pytest -rfEs "${@:2}"
}

# Prints the files that a Python test may not read: the manual, and the C++ sources and their build
# rules, which reach a test only as built programs. Editing them alone reruns no Python test, so
# tests/conftest.py fails a test that opens one. The alerts' tests need the runbook.
unread_files() {
  checkout_files | grep -E '^README\.md$|^docs/|\.(cc|h|cu|cuh)$|(^|/)BUILD$' | grep -vx docs/runbook.md
}

readable_files() { checkout_files | grep -vxFf <(unread_files); }

# Prints what a suite of Python tests depends on: the readable files, and every built program.
# Without a CUDA toolkit, some programs are not built.
suite_inputs() {
  local program
  readable_files &&
    bazel cquery --ui_event_filters=-info --noshow_progress --output=files 'kind(cc_binary, //...)' |
    LC_ALL=C sort | while read -r program; do [[ ! -e $program ]] || echo "$program"; done
}

# Prints what the fuzzer depends on: the sources that Bazel lists for it, and the files that its
# script and its seeds could come from.
fuzz_inputs() {
  readable_files | grep -vE '^(tests/(e2e|deploy)|bench|deploy|docs)/' &&
    bazel cquery --ui_event_filters=-info --noshow_progress 'kind("source file", deps(//tests/fuzz:all))' |
    sed -n 's| (null)$||; s|^//:||p; s|^//\(.*\):|\1/|p'
}

# run_suite PYTHON FOLDER...
# Tests share the cores here, so an idle OpenMP thread must sleep instead of spinning.
run_suite() (
  unread=$(mktemp)
  trap 'rm "$unread"' EXIT
  unread_files >"$unread"
  HF_HUB_OFFLINE=1 LOCKSTEP_UNREAD_FILES=$unread OMP_WAIT_POLICY=passive run_pytest "$@" --numprocesses "$(nproc)" --dist worksteal
)

run_suite_with_deploy_tools() (
  set_up_deploy_tools
  run_suite python "$@"
)

# The hooks for other frameworks are left to `./dev crosscheck`.
run_client_suite() {
  local python
  python=$(torch_python)
  run_suite "$python" tests/client --ignore tests/client/frameworks
}

# refuse_dependencies TARGET FOLDERS RULE
# Bazel's visibility limits only direct dependencies, and this limits the indirect ones too. The
# header that only names a checkpoint's folder is allowed everywhere.
refuse_dependencies() {
  local all
  all=$(bazel cquery --ui_event_filters=-info --noshow_progress "kind(cc_library, deps($1))")
  if grep -v '^//checkpoint:names' <<<"$all" | grep -E "^//($2)[/:]"; then
    die "$3, but $1 depends on the above"
  fi
}

build_and_run_unit_tests() {
  # The build must also load on a machine without CUDA. A pattern passes over the targets that need
  # a toolkit, so the programs are named too.
  LOCKSTEP_CUDA_ROOT="" LOCKSTEP_CUDNN="" bazel build --nobuild //... //:lockstep
  bazel test //...
  # This covers the core, on which it depends.
  refuse_dependencies //coordinator/external 'models|data|storage|checkpoint|rpc|worker|kernels' \
    "the coordinator's core must do no I/O and know no model"
  refuse_dependencies //bin:lockstep-coordinator 'kernels|worker' "the coordinator must link no kernels"
}

# Bazel caches its own stages. The others come first, while Bazel still has the plain build loaded.
run_tests() {
  begin_stages
  stage "build and unit tests" build_and_run_unit_tests
  stage "released interfaces" unless_passed suite_inputs run_suite_with_deploy_tools tests/released
  stage "deployment tests" unless_passed suite_inputs run_suite_with_deploy_tools tests/deploy
  stage "end-to-end tests" unless_passed suite_inputs run_suite "$LOCKSTEP_ENV/bin/python" tests/e2e
  stage "PyTorch client" unless_passed suite_inputs run_client_suite
  stage "fuzzing" unless_passed fuzz_inputs fuzz -runs=3000 -seed=1
  stage "ASan and UBSan" bazel test --config=asan --build_tests_only //...
  stage "TSan" bazel test --config=tsan --build_tests_only //...
}
