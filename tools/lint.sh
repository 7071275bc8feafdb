# shellcheck shell=bash
# The formatters and linters, over every file that git tracks or would track. Sourced by ./dev.

# on_files PATTERNS TOOL ARGUMENTS...: runs one of the linters on the files that match.
on_files() {
  local patterns file
  read -ra patterns <<<"$1"
  echo "$2"
  git ls-files --cached --others --exclude-standard -- "${patterns[@]}" |
    while read -r file; do [[ ! -e $file ]] || echo "$file"; done |
    xargs -d '\n' "$linters/bin/$2" "${@:3}"
}

clang_files='*.cc *.h *.cu *.cuh *.proto'
bazel_files='*BUILD *.bzl WORKSPACE'
# Bazel 7 has the C++ rules built in, and loading them from rules_cc would need a download.
native_rules=-warnings=-native-cc-library,-native-cc-binary,-native-cc-test,-native-cc-toolchain,-native-cc-info
export RUFF_CACHE_DIR=${cache:?}/ruff MYPY_CACHE_DIR=$cache/mypy

set_up_linters() { linters=$(ensure lint tools/environment-lint.yml create_conda_environment); }

format() {
  set_up_linters
  on_files "$clang_files" clang-format -i
  on_files "$bazel_files" buildifier -lint=fix "$native_rules"
  on_files '*.py' ruff format --quiet
}

# These need no build, and take seconds.
quick_checks() {
  set_up_linters
  on_files "$clang_files" clang-format --dry-run --Werror
  on_files "$bazel_files" buildifier -mode=check -lint=warn "$native_rules"
  on_files '*.py' ruff format --check --quiet
  on_files '*.py' ruff check --quiet
  on_files 'bench/*.py deploy/*.py examples/*.py python/*.py tools/*.py' mypy
  on_files '*.sh dev .ci/run tools/gpu-check' shellcheck --external-sources
}

# clang-tidy needs the generated headers, and takes the flags of each file from Bazel.
clang_tidy() {
  set_up_linters
  bazel build //proto:all
  bazel aquery --output=jsonproto 'mnemonic(CppCompile, //...)' |
    "$LOCKSTEP_ENV/bin/python" tools/clang_tidy.py "$LOCKSTEP_ENV" "$linters"
}

# lint [--quick | --clang-tidy]: with no flag, runs both.
lint() {
  [[ $* =~ ^(|--quick|--clang-tidy)$ ]] || die "lint takes --quick, --clang-tidy, or nothing for both"
  begin_stages
  [[ $* == --clang-tidy ]] || stage "quick checks" quick_checks
  if [[ $* != --quick ]]; then
    set_up_toolchain
    stage "clang-tidy" clang_tidy
  fi
}
