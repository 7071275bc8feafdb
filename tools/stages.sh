# shellcheck shell=bash
# Times the stages of a test or lint run, and skips a slow stage that has already passed with the
# same inputs. Sourced by ./dev and .ci/run, from the top of the checkout.

# Starts timing. The outermost script that calls this prints the table of all stages when it exits.
# The scripts that it starts add their rows through the file that LOCKSTEP_STAGES names.
begin_stages() {
  if [[ -z ${LOCKSTEP_STAGES:-} ]]; then
    LOCKSTEP_STAGES=$(mktemp)
    export LOCKSTEP_STAGES
    prints_table=yes
  fi
  trap end_stages EXIT
}

end_stages() {
  [[ -z ${stage_name:-} ]] || finish_stage FAILED
  [[ -n ${prints_table:-} ]] || return 0
  printf '\n%-26s %7s  %s\n' Stage min:sec Result
  cat "$LOCKSTEP_STAGES"
  stage_row total "$SECONDS" ""
  rm "$LOCKSTEP_STAGES"
}

# stage_row NAME SECONDS RESULT
stage_row() { printf '%-26s %4d:%02d  %s\n' "$1" $(($2 / 60)) $(($2 % 60)) "$3"; }

finish_stage() {
  stage_row "$stage_name" $((SECONDS - stage_start)) "$1" | tee -a "$LOCKSTEP_STAGES" | sed 's/^/<== /'
  stage_name=
}

# stage NAME COMMAND...
# A failing COMMAND ends the script through `set -e`, and end_stages reports it. Do not call this
# in a condition: Bash would then ignore failures inside COMMAND.
stage() {
  stage_name=$1 stage_start=$SECONDS stage_result=passed
  echo "==> $1"
  "${@:2}"
  finish_stage "$stage_result"
}

# Prints every file of the checkout, sorted, leaving out Git's files and what builds and runs write.
checkout_files() {
  find . \( -path ./.git -o -path './bazel-*' -o -path ./runs -o -name __pycache__ \) -prune -o \
    -xtype f -printf '%P\n' | LC_ALL=C sort
}

# Prints a hash of all that a stage's result depends on: its command, the files whose names are on
# stdin, the settings in the environment, and the machine. The folders that the settings name stand
# for the toolchain, because each is named by the hash of its pins.
hash_inputs() {
  {
    echo "$@"
    xargs -d '\n' sha256sum -- || exit 1
    env | grep -E '^(LOCKSTEP|PYTEST|DOUBLE)_' | grep -vE '^LOCKSTEP_(STAGES|RERUN)=' | LC_ALL=C sort
    grep -m 1 '^flags' /proc/cpuinfo
    getconf GNU_LIBC_VERSION
    nproc
  } | sha256sum | cut -c1-32
}

# unless_passed LIST_INPUTS COMMAND...
# Runs COMMAND, unless it has passed before with the same contents in every file that the function
# LIST_INPUTS prints. With LOCKSTEP_RERUN=1 it always runs.
unless_passed() {
  local passes=${cache:?}/passed inputs before after
  inputs=$("$1")
  before=$(hash_inputs "${@:2}" <<<"$inputs")
  if [[ -e $passes/$before && ${LOCKSTEP_RERUN:-0} != 1 ]]; then
    echo "Not run: it passed on $(date -r "$passes/$before" '+%F %T') with these same" \
      "$(wc -l <<<"$inputs") input files. LOCKSTEP_RERUN=1 runs it again."
    stage_result="not run: passed before with the same inputs"
    return
  fi
  rm -f "$passes/$before"
  "${@:2}"
  # A pass says nothing about a file that was edited while the stage ran.
  after=$(hash_inputs "${@:2}" <<<"$inputs")
  [[ $after != "$before" ]] || install -D -m 644 /dev/null "$passes/$before"
}
