"""Describes a dataset in its .meta file: which tokenizer made it, and from which files."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput, reading
from lockstep.prepare.rows_writer import absolute_name
from lockstep.tokenizer_file import read_json

MOST_INPUTS = 64
OTHER_VOCABULARY_FILES = (
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "added_tokens.json",
)


@dataclass
class Meta:
    version: int = 1
    tokens: int = 0
    has_prompts: bool = False
    tokenizer: str = ""
    tokenizer_tokens: int = 0
    end_tokens: list[int] = field(default_factory=list)
    inputs: list[dict[str, str]] = field(default_factory=list)

    def add_input(self, path: Path) -> None:
        if len(self.inputs) < MOST_INPUTS:
            with reading(path), path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            # JSON cannot hold the bytes of a path that are not UTF-8.
            name = os.fsencode(absolute_name(path)).decode(errors="backslashreplace")
            self.inputs.append({"path": name, "sha256": digest})

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False).encode() + b"\n"


def digest_lines(spec: dict[str, Any]) -> Iterator[str]:
    vocabulary = spec["model"].get("vocab", {})
    if isinstance(vocabulary, dict):
        tokens = {id: token for token, id in vocabulary.items()}
    else:
        tokens = {id: token for id, (token, _) in enumerate(vocabulary)}
    tokens |= {token["id"]: token["content"] for token in spec.get("added_tokens") or ()}
    for id in sorted(tokens):
        yield f"{id} {tokens[id]}\n"
    for merge in spec["model"].get("merges") or ():
        yield (merge if isinstance(merge, str) else " ".join(merge)) + "\n"


def digest_of_other_files(folder: Path) -> str:
    with reading(folder):
        files = [folder / name for name in OTHER_VOCABULARY_FILES]
        contents = b"".join(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(contents).hexdigest() if contents else ""


def tokenizer_digest(folder: Path) -> str:
    """Is the same however tokenizer.json is laid out. The C++ programs compute it too."""
    file = folder / "tokenizer.json"
    if not file.is_file():
        return digest_of_other_files(folder)
    digest = hashlib.sha256()
    try:
        for line in digest_lines(read_json(file)):
            digest.update(line.encode())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInput(f"{file}: has no vocabulary that can be read. Download it again.") from None
    return digest.hexdigest()
