"""lockstep prepare at its limits, when it fails, and with names that a terminal would obey."""

import gzip
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.harness import children_of, lockstep, wait_until

PYTHON = os.environ["LOCKSTEP_PYTHON"]
# Each thread's stack counts against a limit on memory, so their number is fixed.
VARIABLES = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[2] / "python"),
    "RAYON_NUM_THREADS": "2",
}
LONGEST_ROW = 1 << 24
PAIR = '{"prompt": "q", "completion": "r"}\n'
ODD, ODD_SHOWN = "a\udcff\x1b[2J\n\x9bé", r"a\xff\x1b[2J\x0a\xc2\x9bé"


def limit(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))


def change_tokenizer(folder, **changes):
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def run_module(*words, expect=0, first="", **options):
    """Returns all that the module prints. It runs after the Python statements in `first`."""
    script = f"{first}\nimport runpy; runpy.run_module('lockstep.prepare', run_name='__main__')"
    done = subprocess.run(
        [PYTHON, "-B", "-c", script, *words],
        capture_output=True,
        encoding="utf-8",
        env=VARIABLES,
        timeout=60,
        check=False,
        **options,
    )
    printed = done.stdout + done.stderr
    assert done.returncode == expect, printed
    assert re.fullmatch(r"[^\x00-\x1f\x7f-\x9f]+\n", printed)
    return printed


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def earlier(out):
    """The files of a dataset that is in `out` already."""
    for kind in ("bin", "idx", "mask", "meta", "rows"):
        (out / f"d.{kind}").write_text(f"earlier {kind}")
    return files_in(out)


@pytest.fixture
def prepare(tokenized, tmp_path, out):
    def call(name, text, **options):
        (tmp_path / name).write_text(text)
        return run_module(tokenized, out / "d", tmp_path / name, **options)

    return call


def test_a_long_row_is_not_tokenized_whole(prepare, out):
    row = json.dumps({"prompt": "🙂" * 200_000, "completion": "🙂" * 200_000}, ensure_ascii=False)
    prepare("a.jsonl", row, preexec_fn=limit(resource.RLIMIT_DATA, 192 << 20))
    assert (out / "d.mask").read_bytes()[16:] == bytes(800_001) + b"\1" * 800_001


def test_the_longest_rows_fit_in_the_stated_memory_and_a_longer_one_is_refused(prepare):
    row = '{"text": "a", "other": "'.ljust(LONGEST_ROW - 2, "🙂") + '"}\n'
    cap = limit(resource.RLIMIT_DATA, 512 << 20)
    assert "2 documents" in prepare("a.jsonl", row * 2, preexec_fn=cap)
    longer = '{"text": "a"'.ljust(LONGEST_ROW) + "}\n"
    assert "a.jsonl:1: is over the limit" in prepare("a.jsonl", longer, expect=2)


def test_many_blank_lines_are_not_tokenized_at_once(prepare):
    cap = limit(resource.RLIMIT_DATA, 96 << 20)
    assert "1000005 tokens" in prepare("a.txt", "a" + "\n" * 1_000_000 + "b", preexec_fn=cap)


RUNS = ["▁", "a", "b", "aa", "aaaa", "a" * 8, "▁a"]
MERGES = ["▁ a", "a a", "aa aa", "aaaa aaaa"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("a.txt", "BPE"),
        ("a.jsonl", "BPE"),
        ("a.jsonl", "Unigram"),
    ],
)
def test_a_cut_in_a_run_of_one_letter_changes_no_token(prepare, tokenized, out, name, model):
    """The tokenizer puts ▁ before each window, which shifts the merges in all of a run."""
    bpe = {"vocab": {token: index for index, token in enumerate(RUNS)}, "merges": MERGES}
    unigram = {"vocab": [[token, -1.0] for token in RUNS], "unk_id": 2}
    change_tokenizer(
        tokenized,
        model={"type": model} | (bpe if model == "BPE" else unigram),
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        normalizer={"type": "Replace", "pattern": {"String": "\n"}, "content": "b"},
        post_processor=None,
        truncation=None,
    )
    (tokenized / "config.json").write_text('{"eos_token_id": 9}')
    text = "".join(random.Random(1).choices("ab ", k=70_000)) + "a" * 200_003 + "\n"
    prepare(name, text if name == "a.txt" else json.dumps({"text": text}))
    script = (
        "import sys, tokenizers\n"
        "print(tokenizers.Tokenizer.from_file(sys.argv[1]).encode(sys.stdin.read()).ids)"
    )
    whole = subprocess.check_output(
        [PYTHON, "-c", script, tokenized / "tokenizer.json"], input=text, text=True
    )
    assert np.array_equal(np.fromfile(out / "d.bin", np.uint16), [*json.loads(whole), 9])


# With 170 rows only the .rows file is too large, and only when it is flushed at the end.
@pytest.mark.parametrize("rows", [170, 300, 30_000])
def test_a_full_disk_is_named_and_keeps_the_earlier_dataset(prepare, out, earlier, rows):
    cap = limit(resource.RLIMIT_FSIZE, 4096)
    printed = prepare("a.jsonl", PAIR * rows, preexec_fn=cap, expect=1)
    assert f"{out}/d.bin: cannot be written: File too large. Raise `ulimit -f`" in printed
    assert files_in(out) == earlier


FAIL_ONE_RENAME = """
import os
replace, calls = os.replace, []
def fail_once(*paths):
    calls.append(paths)
    if len(calls) == {}:
        raise OSError(28, "No space left on device")
    replace(*paths)
os.replace = fail_once
"""


@pytest.mark.parametrize("call", [2, 7, 10])
def test_a_failed_rename_puts_the_earlier_dataset_back(prepare, out, earlier, call):
    assert "Free some" in prepare("a.jsonl", PAIR, first=FAIL_ONE_RENAME.format(call), expect=1)
    assert files_in(out) == earlier


def test_a_filesystem_without_nameless_files_gets_the_same_dataset(prepare, out, earlier):
    prepare("a.jsonl", PAIR, first="import os; del os.O_TMPFILE")
    copied = files_in(out)
    prepare("a.jsonl", PAIR)
    assert files_in(out) == copied != earlier


def test_a_lack_of_memory_is_named_and_keeps_the_earlier_dataset(prepare, out, earlier):
    row = '{"text": "a", "other": [' + "[]," * 4_000_000 + "0]}"
    cap = limit(resource.RLIMIT_DATA, 128 << 20)
    assert "a.jsonl: ran out of memory" in prepare("a.jsonl", row, preexec_fn=cap, expect=1)
    assert files_in(out) == earlier


def is_writing(pid, folder):
    """Whether the process has written to a file in `folder`, with a name or without."""
    try:
        return any(
            link.readlink().parent == folder and link.stat().st_size
            for link in Path(f"/proc/{pid}/fd").iterdir()
        )
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGTERM", "SIGABRT", "SIGKILL"])
def test_a_signal_leaves_only_the_earlier_dataset(tokenized, tmp_path, out, earlier, spawn, name):
    def as_in_a_terminal():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)

    source = tmp_path / "a.jsonl.gz"
    source.write_bytes(gzip.compress(PAIR.encode() * 10_000) * 1000)
    words = ["prepare", source, "--model", tokenized, "--out", out / "d", "--force"]
    process = spawn("lockstep", *words, preexec_fn=as_in_a_terminal)
    [python] = wait_until(lambda: children_of(process))
    wait_until(lambda: is_writing(python, out))
    os.kill(python, signal.Signals[name])
    printed = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert name in ("SIGABRT", "SIGKILL") or f"interrupted by {name}" in printed
    assert files_in(out) == earlier


def test_odd_names_work_and_are_printed_with_escapes(tokenized, tmp_path, out):
    model = shutil.copytree(tokenized, tmp_path / ODD)
    (model / ODD).write_text("ab")
    done = lockstep("prepare", model / ODD, "--model", model, "--out", out / ODD)
    assert done.stderr == f"prepared 4 tokens in 1 documents: {out}/{ODD_SHOWN}.bin\n"
    assert set(files_in(out)) == {f"{ODD}.bin", f"{ODD}.idx", f"{ODD}.meta", f"{ODD}.rows"}


def test_errors_print_odd_names_with_escapes(tokenized, tmp_path, out):
    odd, shown = tmp_path / ODD, f"{tmp_path}/{ODD_SHOWN}"
    assert f"{shown}: cannot be read" in run_module(tokenized, out / "d", odd, expect=2)
    odd.write_bytes(b"\xff")
    assert f"{shown}:1: has the byte" in run_module(tokenized, out / "d", odd, expect=2)
    assert f"{shown}/tokenizer.json: is missing" in run_module(odd, out / "d", odd, expect=2)
    assert f"{shown}/d.bin: cannot be written" in run_module(tokenized, odd / "d", odd, expect=2)


def test_an_output_name_that_cannot_be_used_is_refused_at_the_start(tokenized, tmp_path, out):
    (tmp_path / "a.txt").write_bytes(b"\xff")
    (out / "d.idx").mkdir()
    for name, message in [("d", "d.idx: is a folder"), ("d" * 250, "Choose a shorter name")]:
        assert message in run_module(tokenized, out / name, tmp_path / "a.txt", expect=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "unk_token": "\x1b[2J"}},
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "\x1b"}},
    ],
    ids=["error", "panic"],
)
def test_a_fault_in_the_tokenizer_is_one_line(prepare, tokenized, out, changes):
    change_tokenizer(tokenized, **changes)
    assert f"{tokenized}/tokenizer.json" in prepare("a.txt", "xyz", expect=2)
    assert not files_in(out)
