#!/bin/bash
# Checks what the coordinator depends on, directly or not. BUILD makes the two lists of labels.
set -euo pipefail

failed=0

# refuse LIST PATTERN RULE fails the test if a label of LIST matches PATTERN. The headers that only
# name a checkpoint's folder are allowed everywhere.
refuse() {
  local labels
  labels=$(grep -v '^//checkpoint:names' "coordinator/$1")
  if grep -E "$2" <<<"$labels"; then
    echo "$3, but it depends on the above." >&2
    failed=1
  fi
}

refuse core_deps '^//(models|data|storage|checkpoint|rpc|worker|kernels)[/:]' \
  "The coordinator's core must do no I/O and know no model"
refuse server_deps '^//(kernels|worker)[/:]' "The coordinator must link no kernels"
exit "$failed"
