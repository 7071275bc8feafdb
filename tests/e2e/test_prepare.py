"""lockstep prepare, with a tokenizer whose result can be written down."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harness import PROGRAMS, Run, lockstep
from tests.token_files import mask, megatron_index

TEXT = "abc\n\nЖизнь 世界 🙂\u2028ab\n"
ROWS = '{"text": "Привет ab"}\n{"prompt": "q\\n", "completion": "ab!"}\n'


def document(text):
    return [256, *(258 if byte == 0 else byte for byte in text.replace("ab", "\0").encode()), 257]


@pytest.fixture
def prepare(tokenized, tmp_path):
    def call(name, contents, expect=0):
        (tmp_path / name).write_bytes(contents)
        done = lockstep(
            "prepare",
            tmp_path / name,
            "--model",
            tokenized,
            "--out",
            tmp_path / "out/d",
            "--force",
            expect=expect,
        )
        files = {file.suffix: file.read_bytes() for file in tmp_path.glob("out/*")}
        assert not (expect and files)
        # The .rows file differs with the source's name and blank lines. test_locate.py checks it.
        assert expect or files.pop(".rows")
        assert expect or files.pop(".meta")  # This has the source's checksum.
        return done.stderr if expect else files

    return call


def as_saved(text):
    clean = text.encode()
    return [
        clean,
        b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"),
        clean[:-1],
        b"\n" + clean + b"\n\n",
        gzip.compress(clean),
    ]


def test_text_however_it_was_saved(prepare):
    expected = {
        ".bin": np.uint16(document(TEXT)).tobytes(),
        ".idx": megatron_index([len(document(TEXT))], np.uint16),
    }
    assert [prepare("a.txt", contents) for contents in as_saved(TEXT)] == [expected] * 5


def test_rows_however_they_were_saved_and_only_completions_are_supervised(prepare):
    first, second = document("Привет ab"), document("q\nab!")
    expected = {
        ".bin": np.uint16(first + second).tobytes(),
        ".idx": megatron_index([len(first), len(second)], np.uint16),
        ".mask": mask([1] * len(first) + [0, 0, 0, 1, 1, 1]),
    }
    variants = [*as_saved(ROWS), ROWS.replace("}\n", "}\n \n").replace("text", "Text").encode()]
    assert [prepare("a.JSONL", contents) for contents in variants] == [expected] * 6
    assert ".mask" not in prepare("a.jsonl.gz", gzip.compress(b'{"text": "x"}'))


def test_a_row_that_has_its_special_tokens_does_not_get_them_twice(prepare, tokenized):
    file = tokenized / "tokenizer.json"
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {
        "special": True
    }
    added = [
        flags | {"id": 256 + index, "content": text} for index, text in enumerate(["<s>", "</s>"])
    ]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"added_tokens": added}))
    files = prepare("a.jsonl", b'{"prompt": "<s>q", "completion": "r</s>"}')
    assert (files[".bin"], files[".mask"]) == (
        np.uint16(document("qr")).tobytes(),
        mask([0, 0, 1, 1]),
    )


def test_cutting_a_long_text_changes_no_token(prepare):
    text = "x" + "".join(random.Random(1).choices(["a", "b", "ab", "世", "\n"], k=700_000)) + "x\n"
    assert prepare("long.txt", text.encode())[".bin"] == np.uint16(document(text)).tobytes()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", TEXT.encode("utf-16"), "a.txt: is in UTF-16"),
        ("a.txt", "plain".encode("utf-16-le"), "a.txt:1: has a NUL byte, so it is in UTF-16"),
        (
            "a.txt",
            "ok\ncafé".encode("cp1252"),
            "a.txt:2: has the byte 0xe9, so it is not UTF-8, but perhaps Latin-1",
        ),
        ("a.txt", b"\r\n", "a.txt: is empty"),
        ("a.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "a.gz: is a damaged gzip archive"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl:3: is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}', 'a.jsonl:1: has no string "completion"'),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl:1: has half of a surrogate pair"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl:1: is not JSON: it is nested too deeply"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_input_is_named_and_leaves_no_file(prepare, name, contents, message):
    assert message in prepare(name, contents, expect=2)


def prepare_here(folder, model, **options):
    """Prepares a text in `folder`, by relative paths."""
    (folder / "-a.txt").write_text(TEXT)
    return lockstep("prepare", "--model", model, "--out=-d", "--", "-a.txt", cwd=folder, **options)


@pytest.mark.parametrize("name", ["lockstep.py", "lockstep/__init__.py", "json.py"])
def test_the_users_own_python_files_and_variables_are_not_used(tokenized, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise SystemExit(9)")
    variables = {"PYTHONPATH": str(tmp_path), "PYTHONHOME": str(tmp_path), "PYTHONSAFEPATH": ""}
    prepare_here(tmp_path, tokenized, env=os.environ | variables)
    assert (tmp_path / "-d.bin").read_bytes() == np.uint16(document(TEXT)).tobytes()


def test_lockstep_python_may_be_a_relative_path_and_must_exist(tokenized, tmp_path):
    variables = os.environ | {"LOCKSTEP_PYTHON": "./mine"}
    done = prepare_here(tmp_path, tokenized, env=variables, expect=2)
    assert "cannot run ./mine" in done.stderr
    (tmp_path / "mine").symlink_to(os.environ["LOCKSTEP_PYTHON"])
    assert "prepared" in prepare_here(tmp_path, tokenized, env=variables).stderr


def test_the_package_is_found_in_the_installations_share_folder(tokenized, tmp_path):
    prefix = tmp_path / "built at 12:00"
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(PROGRAMS / "lockstep", prefix / "bin")
    done = prepare_here(tmp_path, tokenized, programs=prefix / "bin", expect=2)
    assert f"{prefix}/share/lockstep/python: is missing" in done.stderr
    package = Path(__file__).parents[2] / "python/lockstep"
    shutil.copytree(package, prefix / "share/lockstep/python/lockstep")
    assert "prepared" in prepare_here(tmp_path, tokenized, programs=prefix / "bin").stderr


def test_train_prepares_text_once_and_the_daemons_never_do(tokenized, tmp_path, spawn):
    run = Run(tmp_path / "run 'x' [1]", tokenized.parent / "job.json")
    job = ["data.validation=../words.txt", "optimizer.schedule=constant"]
    assert run.train(*job).result.stderr.count("prepared") == 1
    assert "prepared" not in run.train(*job, "steps=15").result.stderr
    assert (run.export() / "tokenizer.json").read_bytes() == (
        tokenized / "tokenizer.json"
    ).read_bytes()
    result = json.loads(
        lockstep("eval", run.job, "--run-dir", run.folder, "--json", "--set", job[0]).stdout
    )
    assert result["loss"] == run.history()[-1]["validation_loss"]

    coordinator = spawn("lockstep-coordinator", *run.coordinator_arguments("127.0.0.1:0"))
    assert "`lockstep prepare`" in coordinator.communicate(timeout=30)[1]
    assert coordinator.returncode == 2
