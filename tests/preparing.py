"""Runs lockstep.prepare many times without its start-up time, and reads what it wrote."""

import atexit
import json
import os
import struct
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np

INPUTS = Path(__file__).parent / "inputs"
RUN_MODULE = "import runpy; runpy.run_module('lockstep.{}', run_name='__main__')"
# The tokens after the 256 bytes, in the folders that write_model() makes.
SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|call|>"]
BOS, EOS, TURN, END, CALL = range(256, 261)


@cache
def warm_python():
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "python"),
        "PYTHONUTF8": "1",
        "TRANSFORMERS_VERBOSITY": "critical",
        "HF_HUB_OFFLINE": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    process = subprocess.Popen(
        [os.environ["LOCKSTEP_PYTHON"], "-B", "-P", Path(__file__).with_name("warm_python.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
    )
    atexit.register(process.communicate)
    return process


def run_python(folder, code, *arguments, expect=0, **variables):
    """Returns all that `code` prints, when the Python that `lockstep` ships runs it in `folder`."""
    process = warm_python()
    request = [code, [str(word) for word in arguments], str(folder), variables]
    print(json.dumps(request), file=process.stdin, flush=True)
    status, printed = json.loads(process.stdout.readline())
    assert status == expect, printed
    return printed


@dataclass
class Dataset:
    documents: list  # Each one's token ids.
    masks: list | None
    meta: dict
    notices: list

    def texts(self):
        """Spells the documents of a write_model() tokenizer, with supervised parts in « and »."""
        masks = self.masks or [[0] * len(ids) for ids in self.documents]
        return [spell(ids, mask) for ids, mask in zip(self.documents, masks, strict=True)]


def spell(ids, mask):
    text = b""
    for supervised, pairs in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        part = b"".join(bytes([id]) if id < 256 else SPECIAL[id - 256].encode() for id, _ in pairs)
        text += "«".encode() + part + "»".encode() if supervised else part
    return text.decode()


def read_dataset(prefix, notices=()):
    index = Path(f"{prefix}.idx").read_bytes()
    dtype, count = struct.unpack_from("<BQ", index, 17)
    bounds = np.cumsum(np.frombuffer(index, np.int32, count, 34))

    def split(values):
        assert len(values) == bounds[-1]
        return [part.tolist() for part in np.split(values, bounds[:-1])]

    mask = Path(f"{prefix}.mask")
    return Dataset(
        split(np.fromfile(f"{prefix}.bin", {8: np.uint16, 4: np.int32}[dtype])),
        split(np.fromfile(mask, np.uint8, offset=16)) if mask.exists() else None,
        json.loads(Path(f"{prefix}.meta").read_bytes()),
        list(notices),
    )


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_model(folder, **settings):
    """A tokenizer with one token for each byte, which puts <s> before a text."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    opening = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokenizer = {
        "added_tokens": [
            {"id": id, "content": text, "special": True} | flags
            for id, text in enumerate(SPECIAL, 256)
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": opening,
            "pair": opening,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
            "byte_fallback": True,
        },
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


class Workshop:
    """Prepares the dataset `d` in a folder. A file is given by its path, or as (name, contents)."""

    def __init__(self, folder, model=None, **settings):
        self.folder = folder
        self.model = model or write_model(folder / "model", **settings)

    def run(self, files, expect, **variables):
        paths = [self.write(*file) if isinstance(file, tuple) else file for file in files]
        code = RUN_MODULE.format("prepare")
        return run_python(self.folder, code, self.model, "d", *paths, expect=expect, **variables)

    def write(self, name, contents):
        data = contents.encode() if isinstance(contents, str) else contents
        (self.folder / name).write_bytes(data)
        return name

    def prepare(self, *files, **variables):
        *notices, last = self.run(files, 0, **variables).splitlines()
        assert last.startswith("prepared ")
        return read_dataset(self.folder / "d", notices)

    def rows(self, *rows, **variables):
        return self.prepare(("a.jsonl", jsonl(*rows)), **variables)

    def refusal(self, *files):
        for earlier in self.folder.glob("d.*"):
            earlier.unlink()
        line = self.run(files, 2).splitlines()[-1]
        assert not list(self.folder.glob("d.*"))
        return line.removeprefix("lockstep: ")

    def row_refusal(self, row):
        return self.refusal(("a.jsonl", jsonl(row)))

    def locate(self, dataset):
        """Returns what lockstep.locate says of each document."""
        samples, first = [], 0
        for ids in dataset.documents:
            place = {"first_token": first, "tokens": len(ids)}
            samples.append({"dataset": "d.bin", "token_bytes": 2, "header_bytes": 0} | place)
            first += len(ids)
        self.write("request.json", json.dumps({"model": str(self.model), "samples": samples}))
        run_python(self.folder, RUN_MODULE.format("locate"), "request.json", "answer.json")
        return json.loads((self.folder / "answer.json").read_bytes())["samples"]
