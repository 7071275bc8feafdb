# shellcheck shell=bash
# Builds tests/fuzz with clang, since libFuzzer needs its instrumentation, and runs it. Sourced by ./dev.

# fuzz_sources: prints each .cc file that the fuzzer needs, after generating those of protos.
# Bazel knows the list, so a parser can move or be split without an edit here.
fuzz_sources() {
  local labels label file
  labels=$(bazel cquery --ui_event_filters=-info --noshow_progress \
    'filter("^//.*\.(cc|proto)$", kind("source file", deps(//tests/fuzz:parsers)))' | cut -d ' ' -f 1) || return
  for label in $labels; do
    file=${label#//}
    file=${file/://}
    if [[ $file == *.proto ]]; then
      bazel build "${label%.proto}" >&2 || return
      file=bazel-bin/${file%.proto}.pb.cc
    fi
    echo "$file"
  done
}

# fuzz LIBFUZZER_FLAGS...
fuzz() (
  set_up_linters
  local work parser
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  local flags=(-std=c++20 -DNDEBUG -D_GLIBCXX_CHRONO_IO_H -w -I. -Ibazel-bin -isystem "$LOCKSTEP_ENV/include"
    -includetools/bazel/sanitizer_abi.h
    --target=x86_64-conda-linux-gnu "--gcc-toolchain=$LOCKSTEP_ENV" "--sysroot=$LOCKSTEP_ENV/x86_64-conda-linux-gnu/sysroot"
    -fclang-abi-compat=17 "-fsanitize=fuzzer,address,integer-divide-by-zero,signed-integer-overflow,bounds" -fno-sanitize-recover=all)
  local sources source
  sources=$(fuzz_sources)
  # An object is named for its whole path, since files in different folders share names.
  for source in $sources; do printf '%s\n' "$source" -o "$work/${source//\//-}.o"; done |
    xargs -d '\n' -n 3 -P "$(nproc)" "${linters:?}/bin/clang++-22" "${flags[@]}" -c
  "$linters/bin/clang++-22" "${flags[@]}" "$work"/*.o -o "$work/parsers" -B"$LOCKSTEP_ENV/bin" -L"$LOCKSTEP_ENV/lib" \
    -Wl,-rpath,"$LOCKSTEP_ENV/lib",--as-needed,--allow-shlib-undefined -lprotobuf -lutf8_validity -lyaml-cpp "$LOCKSTEP_ENV"/lib/libabsl_*.so
  "$LOCKSTEP_ENV/bin/python" -m tests.fuzz.seeds "$work/seeds"
  for parser in "$work"/seeds/*; do
    echo -n "fuzz ${parser##*/}: "
    LOCKSTEP_PARSER=${parser##*/} LOCKSTEP_SCRATCH=$work "$work/parsers" "$parser" -max_len=2048 -timeout=10 -rss_limit_mb=1024 \
      -malloc_limit_mb=64 "$@" 2>"$work/log" || { tail -n 60 "$work/log" && exit 1; }
    tail -n 1 "$work/log"
  done
)
