"""python -m lockstep.locate, on what lockstep prepare wrote and on the datasets of other tools."""

import gzip
import json
import os
import random
import re
import resource
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.harness import Run, lockstep
from tests.token_files import llmc, megatron_index

PYTHON = os.environ["LOCKSTEP_PYTHON"]
VARIABLES = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
NO_LIBRARY = "import sys; sys.modules['tokenizers'] = None"
WAYS_TO_SAVE = {
    "plain": str.encode,
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
}


def change_tokenizer(folder, **changes):
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def model(tokenized):
    """A text without "ab" has one token for each byte, between <s> and </s>."""
    decoders = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    change_tokenizer(tokenized, decoder={"type": "Sequence", "decoders": decoders})
    return tokenized


@pytest.fixture
def prepare(model, tmp_path):
    """Prepares d.bin from files that it names by relative paths."""

    def call(files):
        for name, contents in files.items():
            (tmp_path / name).write_bytes(contents)
        lockstep("prepare", *files, "--model", model, "--out", "d", "--force", cwd=tmp_path)

    return call


def run_module(request, answer, first="", **options):
    script = f"{first}\nimport runpy; runpy.run_module('lockstep.locate', run_name='__main__')"
    command = [PYTHON, "-B", "-c", script, request, answer]
    return subprocess.run(
        command, capture_output=True, text=True, env=VARIABLES, timeout=60, check=False, **options
    )


def sample(dataset, first, count, **shape):
    place = {"dataset": str(dataset), "first_token": first, "tokens": count}
    return {"token_bytes": 2, "header_bytes": 0} | place | shape


@pytest.fixture
def ask(model, tmp_path):
    def call(samples, **options):
        request, answer = tmp_path / "request.json", tmp_path / "answer.json"
        request.write_text(json.dumps({"model": str(model), "samples": samples}))
        done = run_module(request, answer, **options)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
        return json.loads(answer.read_bytes().decode())["samples"]

    return call


@pytest.fixture
def places(ask, tmp_path):
    """Returns the file, the row and the last row of each (first token, count) in d.bin."""

    def call(spans, **shape):
        answers = ask([sample(tmp_path / "d.bin", *span, **shape) for span in spans])
        return [tuple(map(answer.get, ("file", "row", "last_row"))) for answer in answers]

    return call


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def lines_of_tokens(text, pattern=rb"(?s)."):
    """The first and last line of each token of a text file, if `pattern` matches each token."""
    data = (text.rstrip("\n") + "\n").encode()
    line_of_byte = [number for number, line in enumerate(data.splitlines(True), 1) for _ in line]
    start = len(data) - len(data.lstrip(b"\n"))
    matches = re.compile(pattern).finditer(data, start)
    lines = [(line_of_byte[match.start()], line_of_byte[match.end() - 1]) for match in matches]
    return [(line_of_byte[start],) * 2, *lines, (line_of_byte[-1],) * 2]


def long_text():
    """It begins with more than a block of blank lines, and takes several windows."""
    words = random.Random(1).choices(["x", "y ", "世界", "\u2028", "\n", "\n\n\n"], k=120_000)
    return "\n" * 70_000 + "x" + "".join(words) + "z" * 3000 + "\n\n\n"


def spans_within(tokens):
    """The first and last tokens alone, a run longer than a stretch, and random samples."""
    generator = random.Random(2)
    singles = [*range(1100), *range(tokens - 5, tokens)]
    starts = generator.choices(range(tokens - 100), k=4096 - len(singles))
    return [(first, 1) for first in singles] + [(at, generator.randint(1, 100)) for at in starts]


def expected_places(file, lines, spans):
    return [(str(file), lines[first][0], lines[first + count - 1][1]) for first, count in spans]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_each_jsonl_row_is_found_on_the_line_that_it_names(prepare, ask, tmp_path, way):
    def line(number):
        row = {"text": f"é\n{number}"} if number % 3 else {"prompt": "é\n", "completion": "%d"}
        blank = {1: "", 2: " ", 5: '{"text": ""}'}
        return blank.get(number % 7, json.dumps(row).replace("%d", str(number))) + "\n"

    prepare({"a.jsonl": WAYS_TO_SAVE[way]("".join(map(line, range(1, 7001))))})
    tokens = np.fromfile(tmp_path / "d.bin", np.uint16)
    starts, ends = (np.flatnonzero(tokens == special).tolist() for special in (256, 257))
    spans = [(start, end + 1 - start) for start, end in zip(starts, ends, strict=True)]
    file = str(tmp_path / "a.jsonl")
    assert ask([sample(tmp_path / "d.bin", *span) for span in spans]) == [
        {"file": file, "row": number, "last_row": number, "text": f"<s>é\n{number}</s>"}
        for number in range(1, 7001)
        if number % 7 not in (1, 2, 5)
    ]


def test_a_long_row_stays_on_its_line(prepare, places, tmp_path):
    prepare({"a.jsonl": jsonl("x", "y\n" * 100_000, "z")})
    file = str(tmp_path / "a.jsonl")
    assert places([(2, 2), (150_000, 9), (200_004, 2)]) == [
        (file, 1, 2),
        (file, 2, 2),
        (file, 2, 3),
    ]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_each_token_of_a_text_is_found_on_its_line(prepare, places, tmp_path, way):
    prepare({"a.txt": WAYS_TO_SAVE[way](long_text())})
    lines = lines_of_tokens(long_text())
    spans = spans_within(len(lines))
    assert places(spans) == expected_places(tmp_path / "a.txt", lines, spans)
    assert (tmp_path / "d.rows").stat().st_size < (tmp_path / "d.bin").stat().st_size / 50


def test_a_token_may_span_lines_and_have_four_bytes(prepare, places, model, tmp_path):
    bpe = json.loads((model / "tokenizer.json").read_text())["model"]
    bpe["vocab"] |= {"\n": 70_000, "x": 70_001, "\n\n": 70_002, "\nx": 70_003}
    change_tokenizer(model, model=bpe | {"merges": [["\n", "\n"], ["\n", "x"]]})
    prepare({"a.txt": long_text().encode()})
    lines = lines_of_tokens(long_text(), rb"(?s)\n\n|\nx|.")
    spans = spans_within(len(lines))
    assert places(spans, token_bytes=4) == expected_places(tmp_path / "a.txt", lines, spans)


def test_lines_are_exact_with_a_tokenizer_that_drops_newlines(prepare, places, model, tmp_path):
    change_tokenizer(model, pre_tokenizer={"type": "CharDelimiterSplit", "delimiter": "\n"})
    prepare({"a.txt": long_text().encode()})
    lines = lines_of_tokens(long_text(), rb"[^\n]")
    spans = spans_within(len(lines))
    assert places(spans) == expected_places(tmp_path / "a.txt", lines, spans)


def test_a_sample_in_several_files_names_the_one_with_most_of_it(prepare, places, tmp_path):
    # The files have the tokens 0 to 5, 6 to 13, and 14 to 16.
    prepare({"a.jsonl": jsonl("1", "2"), "b.txt": b"\n\n3\n4\n5", "c.jsonl": b"\n" + jsonl("2")})
    a, b, c = (str(tmp_path / name) for name in ("a.jsonl", "b.txt", "c.jsonl"))
    assert places([(2, 6), (4, 6), (4, 4), (0, 17), (13, 3)]) == [
        (a, 1, 2),
        (b, 3, 4),
        (a, 2, 2),
        (b, 3, 5),
        (c, 2, 2),
    ]


def test_a_path_that_is_not_utf8_is_shown_with_escapes(prepare, places, tmp_path):
    prepare({"é\udcff.jsonl": jsonl("x")})
    assert places([(0, 3)]) == [(f"{tmp_path}/é\\xff.jsonl", 1, 1)]


def test_what_train_prepared_names_the_users_file(model, ask, tmp_path):
    (tmp_path / "mine.jsonl").write_bytes(b"\n" + jsonl("x" * 2000, "y" * 2000))
    run = Run(tmp_path / "run", model.parent / "job.json")
    run.train(f"data.train={tmp_path}/mine.jsonl", "steps=1", "optimizer.schedule=constant")
    [rows] = run.folder.rglob("*.rows")
    assert ask([sample(rows.with_suffix(".bin"), 2000, 4)]) == [
        {"file": f"{tmp_path}/mine.jsonl", "row": 2, "last_row": 3, "text": "x</s><s>y"}
    ]


def test_the_rows_file_has_the_documented_layout(prepare, tmp_path):
    prepare({"a.jsonl": b"\n" + jsonl("x", "y")})
    data, path = (tmp_path / "d.bin").read_bytes(), bytes(tmp_path / "a.jsonl")
    sources = struct.pack("<QI", 0, len(path)) + path
    expected = b"LOCKROWS" + struct.pack("<QQQII", 1, 12, 2, 2, zlib.crc32(data * 2 + sources))
    for token, line in [(0, 2), (3, 3)]:
        place = struct.pack("<QQI", token, line, 0)
        expected += place + struct.pack("<I", zlib.crc32(place + data[2 * token :][:6]))
    assert (tmp_path / "d.rows").read_bytes() == expected + sources


def overwrite(offset, new):
    return lambda good: good[:offset] + new + good[offset:][len(new) :]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        pytest.param("d.bin", overwrite(2, b"z"), id="another start"),
        pytest.param("d.bin", overwrite(-4, b"z"), id="another end"),
        pytest.param("d.bin", overwrite(100_010, b"z"), id="another middle"),
        pytest.param("d.rows", overwrite(8, b"\2"), id="a later version"),
        pytest.param("d.rows", overwrite(16, b"\1"), id="another size"),
        pytest.param("d.rows", overwrite(24, b"\xff" * 8), id="a damaged count"),
        pytest.param("d.rows", overwrite(40 + 500 * 24 + 8, b"\1"), id="a damaged line"),
        pytest.param("d.rows", overwrite(-1, b"?"), id="a damaged path"),
        pytest.param("d.rows", lambda good: good[:20], id="cut short"),
    ],
)
def test_a_stale_or_damaged_rows_file_gives_way_to_the_index(
    prepare, places, tmp_path, name, change
):
    prepare({"a.jsonl": b"\n" * 9 + jsonl(*["x" * 98] * 1000)})
    assert places([(50_000, 101)]) == [(str(tmp_path / "a.jsonl"), 510, 511)]
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    assert places([(50_000, 101)]) == [(None, 501, 502)]


def test_another_tools_documents_may_be_several_sequences_or_empty(places, tmp_path):
    (tmp_path / "d.bin").write_bytes(np.int32([120] * 9).tobytes())
    index = megatron_index([2, 3, 0, 4], np.int32)
    bounds = np.int64([0, 2, 3, 4]).tobytes()
    (tmp_path / "d.IDX").write_bytes(index[:26] + struct.pack("<Q", 4) + index[34:-40] + bounds)
    spans = [(0, 5), (4, 2), (5, 4)]
    assert places(spans, token_bytes=4) == [(None, 1, 1), (None, 1, 3), (None, 3, 3)]
    (tmp_path / "d.IDX").write_bytes(megatron_index([2, 3], np.int32))
    assert places(spans, token_bytes=4) == [(None, None, None)] * 3


def test_datasets_without_an_index_give_their_text_in_the_order_asked(ask, tmp_path):
    (tmp_path / "bare.bin").write_bytes(np.uint16([*b"hello", 0xC3]).tobytes())
    (tmp_path / "llmc.bin").write_bytes(llmc([*b"world"], np.uint32))
    samples = [
        sample(tmp_path / "bare.bin", 1, 3),
        sample(tmp_path / "llmc.bin", 2, 3, token_bytes=4, header_bytes=1024),
        sample(tmp_path / "bare.bin", 5, 1),
    ]
    assert ask(samples) == [{"text": "ell"}, {"text": "rld"}, {"text": "\ufffd"}]


def test_a_huge_dataset_is_not_read_whole(ask, tmp_path):
    with (tmp_path / "d.bin").open("wb") as file:
        file.seek((1 << 38) - 2)
        file.write(b"x\0")
    (tmp_path / "d.idx").write_bytes(megatron_index([1 << 30] * 128, np.uint16))

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (96 << 20, 96 << 20))

    answers = ask([sample(tmp_path / "d.bin", (1 << 37) - 1, 1)], preexec_fn=cap_memory)
    assert answers == [{"row": 128, "last_row": 128, "text": "x"}]


def test_what_needs_the_datasets_tokenizer_is_left_out_without_it(prepare, ask, model, tmp_path):
    prepare({"a.jsonl": b"\n" + jsonl("x"), "b.txt": b"x\ny\n"})
    samples = [sample(tmp_path / "d.bin", 0, 3), sample(tmp_path / "d.bin", 6, 1)]
    row = {"file": f"{tmp_path}/a.jsonl", "row": 2, "last_row": 2}
    change_tokenizer(model, decoder=None)  # Its newlines now read as <0x0A>.
    assert ask(samples)[1] == {"file": f"{tmp_path}/b.txt", "text": "<0x79>"}
    (model / "tokenizer.json").unlink()
    assert ask(samples, first=NO_LIBRARY) == [row, {"file": f"{tmp_path}/b.txt"}]


@pytest.mark.parametrize(
    ("change", "options", "code", "message"),
    [
        ({"dataset": "gone.bin"}, {}, 2, "gone.bin: cannot be read: No such file"),
        ({"tokens": 3}, {}, 2, "d.bin: has 2 tokens, and a sample needs 3"),
        ({"token_bytes": 3}, {}, 2, 'sample 0: has 3 as "token_bytes"'),
        ({"first_token": -1}, {}, 2, 'sample 0: has no integer "first_token"'),
        ({}, {"request": "d.bin"}, 2, "d.bin: is not JSON"),
        ({}, {"first": NO_LIBRARY}, 2, "lacks the tokenizers library"),
        ({}, {"answer": "gone/answer.json"}, 1, "gone/answer.json: cannot be written"),
    ],
)
def test_a_failure_is_one_line(model, tmp_path, change, options, code, message):
    (tmp_path / "d.bin").write_bytes(b"x\0y\0")
    request = {"model": str(model), "samples": [sample("d.bin", 0, 2) | change]}
    (tmp_path / "request.json").write_text(json.dumps(request))
    names = {"request": "request.json", "answer": "answer.json"}
    done = run_module(**names | options, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert message in line
    assert done.returncode == code
    assert not (tmp_path / "answer.json").exists()
