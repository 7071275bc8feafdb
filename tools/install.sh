# shellcheck shell=bash
# Installs the programs so that they need neither the checkout nor the cache. Sourced by ./dev.

# install_programs BUILT_FOLDER PREFIX
install_programs() {
  local program library libraries=$2/lib/lockstep patchelf=$LOCKSTEP_ENV/bin/patchelf
  local programs=(lockstep lockstep-coordinator lockstep-worker)
  mkdir -p "$2/bin" "$libraries"
  # The C library is the system's. Every other one is copied.
  for program in "${programs[@]}"; do ldd "$1/$program"; done |
    sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u | while read -r library; do
    [[ $library == "$LOCKSTEP_ENV"/* || $library == "$LOCKSTEP_GLOO"/* ]] || continue
    install -m 755 "$library" "$libraries"
    "$patchelf" --set-rpath "\$ORIGIN" "$libraries/${library##*/}"
  done
  for program in "${programs[@]}"; do
    install -m 755 "$1/$program" "$2/bin"
    "$patchelf" --force-rpath --set-rpath "\$ORIGIN/../lib/lockstep" "$2/bin/$program"
  done
  echo "Installed ${programs[*]} in $2/bin"
}
