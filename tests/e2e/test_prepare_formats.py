"""The formats that datasets come in, under any name and however they were saved."""

import gzip
import hashlib
import io
import json
import shutil

import numpy as np
import pytest

from tests.preparing import EOS, INPUTS, Workshop, jsonl, run_python

ROWS = [
    {"prompt": 'Say "é",\nplease', "completion": " 007"},
    {"text": "NA"},
    {"prompt": "q", "completion": "{\t;"},
]
TEXTS = ['<s>Say "é",\nplease« 007</s>»', "«<s>NA</s>»", "<s>q«{\t;</s>»"]
# As a table has them: each row has every column.
UNION = [{"id": 1, "text": None, "prompt": None, "completion": None} | row for row in ROWS]
CSV = 'id,prompt,completion,text\n1,"Say ""é"",\nplease", 007,\n2,,,NA\n3,q,"{\t;",\n'

WRITE_TABLES = """
import json, sys, pyarrow as pa, pyarrow.feather, pyarrow.parquet as pq
table = pa.Table.from_pylist(json.loads(sys.argv[1]))
pq.write_table(table, "parquet", row_group_size=2)
titled = table.rename_columns([name.title() for name in table.schema.names])
pa.feather.write_feather(titled, "file")
with pa.ipc.new_stream("stream", table.schema) as writer:
    writer.write_table(table, max_chunksize=2)
for name in sys.argv[2:]:
    with pa.CompressedOutputStream(name + ".zst", "zstd") as packed:
        packed.write(open(name, "rb").read())
"""


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def rows_located(shop, dataset):
    return [(place["file"], place["row"]) for place in shop.locate(dataset)]


def test_the_containers_case(tmp_path):
    case = INPUTS / "json-array-and-other-containers"
    shop = Workshop(tmp_path, case / "model")
    names = ["array.json", "line.json", "t.arrow", "t.parquet", "t.jsonl.zst"]
    dataset = shop.prepare(*(case / name for name in [*names, "shard.npy"]))
    texts = [place["text"] for place in shop.locate(dataset)]
    assert texts[:-1] == ["the cat</s>", "the boat</s>"] * len(names)
    assert dataset.documents[-1] == np.load(case / "shard.npy").tolist()


def test_the_raw_text_case(tmp_path):
    case = INPUTS / "rows-read-as-raw-text"
    shop = Workshop(tmp_path, case / "model")
    read = shop.prepare(case / "rows.csv", case / "rows.jsonl.00")
    right = shop.rows(
        {"prompt": 'Say "cat"', "completion": " cat"}, {"prompt": "Cat?", "completion": " naps"}
    )
    assert (read.documents, read.masks) == (right.documents, right.masks)


def test_every_format_gives_the_same_rows_and_each_row_is_located(shop, tmp_path):
    lines = {
        shop.write("jsonl", "\n" + jsonl(*UNION)): [2, 3, 4],
        shop.write("array", json.dumps(ROWS)): [1, 2, 3],
        shop.write("objects", "\n".join(json.dumps(row, indent=1) for row in ROWS)): [1, 5, 8],
        shop.write("csv", CSV): [2, 4, 5],
    }
    lines |= dict.fromkeys(["parquet", "file", "stream"], (1, 2, 3))
    run_python(tmp_path, WRITE_TABLES, json.dumps(UNION), *lines)
    for name in list(lines):
        shop.write(f"{name}.gz", gzip.compress((tmp_path / name).read_bytes()))
        lines |= {f"{name}.gz": lines[name], f"{name}.zst": lines[name]}
    dataset = shop.prepare(*lines)
    assert (dataset.texts(), dataset.notices) == (TEXTS * len(lines), [])
    expected = [(str(tmp_path / name), row) for name, rows in lines.items() for row in rows]
    assert rows_located(shop, dataset) == expected


def test_rows_are_read_under_any_name_and_however_they_were_saved(shop):
    tsv = CSV.replace(",", "\t").replace('"\t\nplease', '",\nplease')
    contents = [jsonl(*ROWS), json.dumps(ROWS, indent=2), CSV, tsv]
    contents.append(CSV.replace(",", ";").replace('";\nplease', '",\nplease'))
    contents.append(CSV.replace("id,prompt", "My rows,,,\n,,,\nID,Prompt ") + ",,,\n")
    files = [
        (f"{number}-{way}{extension}", saved)
        for number, text in enumerate(contents)
        for way, saved in enumerate([text, "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n"])
        for extension in ("", ".TXT", ".00", ".CSV" if number > 1 else ".jl")
    ]
    assert shop.prepare(*files).texts() == TEXTS * len(files)


def test_files_that_were_joined_give_all_their_rows(shop):
    files = [("a.csv", CSV + "\ufeff" + CSV), ("a.json", json.dumps(ROWS) * 2)]
    assert shop.prepare(*files).texts() == TEXTS * 4


def test_an_array_is_read_across_blocks(shop):
    rows = [{"text": f"🙂{n}" * (n % 50 + 1), "n": [True, None, -1e-5] * 9} for n in range(2000)]
    dataset = shop.prepare(("a.json", json.dumps(rows)))
    assert dataset.texts() == [f"<s>{row['text']}</s>" for row in rows]


def test_prose_with_commas_and_braces_stays_text(shop):
    texts = [
        "Roses, red\nViolets, blue\nSugar, sweet\n",
        "Well, text, as they say, is text.\nAnd so on.\n",
        "First,second\nand then a line without one.\n",
        "{braces} open this line\n{and this}\n",
        '{"a": 1} is an object in JSON.\nIt has one key.\n',
        'A row looks so:\n{"text": "a"}\nand a file has many.\n',
        "[1] A footnote.\n[2] Another.\n",
        '["Hush," she said.]\n',
        "\tIndented\n\tlines\n\tof verse\n",
        "text\nis the first word.\n",
        "| text | prompt |\n|---|---|\n| a | b |\n\nA table in Markdown.\n",
        "# Title\n\n| text | prompt |\n|---|---|\n| a | b |\n",
        "# Rows\nLook so:\n```\nprompt,completion\nq,a\n```\nThat is all.\n",
        "PAR1 is a receptor.\n",
    ]
    dataset = shop.prepare(*((f"{number}.txt", text) for number, text in enumerate(texts)))
    assert dataset.texts() == [f"<s>{text}</s>" for text in texts]


def test_an_empty_column_is_absent_and_an_empty_row_is_passed_over(shop):
    empty = {"prompt": "", "completion": None, "messages": [], "tools": "", "output": float("nan")}
    dataset = shop.rows(empty | {"text": "a"}, empty | {"text": ""}, {"text": None, "id": 3})
    assert dataset.texts() == ["<s>a</s>"]
    [notice] = dataset.notices
    assert "a.jsonl:2: has no text, and is passed over" in notice


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
UNKNOWN = {"question": "q", "answer": "a"}
UNKNOWN_KEYS = 'Its keys are "question", "answer". Rename the keys to "text"'
# For each name, contents that are refused, with a part of the message.
REFUSED = {
    "a.txt": {
        POINTER: "a.txt: is a Git LFS pointer",
        jsonl(UNKNOWN, UNKNOWN): f"a.txt:1: has nothing to train on. {UNKNOWN_KEYS}",
        "question,answer\nq,a\n": f"no columns to train on. {UNKNOWN_KEYS}",
        "Title\nquestion,answer\nq,a\nr,b\n": "a.txt:2: is a table's header",
        f"```csv\n{CSV}```\n": "a.txt: has rows within a Markdown code fence",
        "messages\n\"[{'role': 1}]\"\n": 'a.txt:2: has a string as "messages"',
        jsonl(*ROWS)[9:]: "a.txt:1: is not JSON",
        "{'text': 'a'}\n": "a.txt:1: is not JSON",
        '["a", "b"]': "a.txt:1: row 1: is a string, not an object",
    },
    "a.parquet": {
        POINTER: "a.parquet: is a Git LFS pointer",
    },
    "a.tsv": {
        "question\tanswer\n": f"no columns to train on. {UNKNOWN_KEYS}",
    },
    "a.json": {
        json.dumps({"data": ROWS}): 'has nothing to train on. Its keys are "data".',
        '[{"text": "a"},\n{"text": 5}]': 'a.json:2: row 2: has no string "text": it is',
        '[{"text": "a"}': "a.json:1: is not JSON: a comma or the end",
        '[{"text": "a"},\n': "a.json:2: is not JSON",
    },
    "a.jsonl": {
        '{"text": "a"\n{"text": "b"}\n': "a.jsonl:1: is not JSON",
        '{"prompt": "q", "chosen": "a"}': 'Its keys are "prompt", "chosen"',
        '{"prompt": [{}], "completion": "a"}': "a list as only one of",
    },
    "a.csv": {
        "prompt,completion\nq,a\nq,a,b\n": "a.csv:3: has 3 fields, and the header has 2",
        "prompt,completion\nTotal,\n": 'a.csv:2: has no string "completion": it is empty',
        'text\na\n"b\nc\n': "a.csv:3: has a stray quote",
        "text,Text\na,b\n": 'a.csv:1: has several columns "text"',
        b"text\na\ncaf\xe9\n": "a.csv:3: has the byte 0xe9",
        "text\n": "a.csv: is empty",
    },
    "a.gz": {
        gzip.compress(gzip.compress(b"a")): "a.gz: is compressed twice",
    },
    "a.npy": {
        npy(np.float32([1])): "a.npy: holds float32 in the shape (1,)",
        npy(np.int64([[1, 2], [3, -100]])): "a.npy: row 2: holds -100",
        npy(np.uint32([1 << 31])): "a.npy: row 1: holds 2147483648",
        npy(np.ones((2, 3), np.int32).T): "a.npy: is in Fortran's order",
        npy(np.uint16([1, 2]))[:-1]: "a.npy: is a damaged .npy file",
        npy(np.uint16([1, 2])) * 2: "a.npy: has data after its array",
        npy(np.uint16([])): "a.npy: is empty",
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(shop, name):
    for contents, message in REFUSED[name].items():
        assert message in shop.refusal((name, contents))


def test_a_table_without_known_columns_or_without_its_end_is_refused(shop, tmp_path):
    run_python(tmp_path, WRITE_TABLES, json.dumps([UNKNOWN]))
    assert f"parquet: has no columns to train on. {UNKNOWN_KEYS}" in shop.refusal("parquet")
    run_python(
        tmp_path, WRITE_TABLES, json.dumps([UNION[0], UNION[1] | {"text": None, "prompt": "q"}])
    )
    assert shop.refusal("stream").startswith('stream: row 2: has no string "completion"')
    run_python(tmp_path, WRITE_TABLES, json.dumps(UNION), shop.write("jsonl", jsonl(*ROWS)))
    for name in ("parquet", "file", "stream", "jsonl.zst"):
        cut = (tmp_path / name).read_bytes()[:-20]
        assert shop.refusal(("cut", cut)).startswith("cut: is a damaged ")
    joined = (tmp_path / "stream").read_bytes() * 2
    assert "after row 3: it goes on after the end" in shop.refusal(("joined", joined))


def test_a_row_over_the_limit_is_refused_in_each_format(shop, tmp_path):
    text = "a" * ((1 << 24) + 1)
    code = "import pyarrow as pa, pyarrow.parquet as pq\n"
    run_python(tmp_path, code + f"pq.write_table(pa.table({{'text': ['a' * {len(text)}]}}), 'a')")
    files = {
        "a: row 1": "a",
        "a.csv:2": ("a.csv", f"text\n{text}\n"),
        "a.json:1": ("a.json", f'[{{"text": "{text}"}}]'),
    }
    for place, file in files.items():
        assert shop.refusal(file).startswith(f"{place}: is over the limit of 16777216 characters")


def test_token_shards_need_no_tokenizer(shop, tmp_path):
    shutil.rmtree(shop.model)
    long = np.arange(150_000) % 65_536
    files = [
        ("a.npy", npy(long.astype(np.int64))),
        ("b", gzip.compress(npy(np.array([[1, 2], [3, 4]], ">u4")))),
    ]
    dataset = shop.prepare(*files)
    assert (dataset.documents, dataset.masks) == ([long.tolist(), [1, 2], [3, 4]], None)
    assert (tmp_path / "d.bin").stat().st_size == 2 * 150_004
    meta = dataset.meta
    assert (meta["tokenizer"], meta["tokenizer_tokens"], meta["end_tokens"]) == ("", 0, [])
    rows = [(f"{tmp_path}/a.npy", 1), (f"{tmp_path}/b", 1), (f"{tmp_path}/b", 2)]
    assert rows_located(shop, dataset) == rows
    assert shop.prepare(("c.npy", npy(np.uint32([7, 70_000])))).documents == [[7, 70_000]]


def test_the_meta_file_names_the_tokenizer_and_the_first_inputs(shop, tmp_path):
    packed = gzip.compress(b"a")
    spec = json.loads((shop.model / "tokenizer.json").read_text())
    lines = [f"{id} <0x{id:02X}>\n" for id in range(256)]
    lines += [f"{token['id']} {token['content']}\n" for token in spec["added_tokens"]]
    assert shop.prepare(*((f"{n}.gz", packed) for n in range(65))).meta == {
        "version": 1,
        "tokens": 65 * 4,
        "has_prompts": False,
        "tokenizer": hashlib.sha256("".join(lines).encode()).hexdigest(),
        "tokenizer_tokens": 261,
        "end_tokens": [EOS],
        "inputs": [
            {"path": f"{tmp_path}/{n}.gz", "sha256": hashlib.sha256(packed).hexdigest()}
            for n in range(64)
        ],
    }
