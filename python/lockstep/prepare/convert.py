"""Passes each input file through the reader, the encoder and the dataset's writer."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from lockstep.prepare.dataset import DatasetWriter
from lockstep.prepare.encoder import Encoder, tokenizer_errors
from lockstep.prepare.errors import BadInput, reading
from lockstep.prepare.jsonl import is_jsonl, read_rows
from lockstep.prepare.progress import Progress
from lockstep.prepare.terminal import say
from lockstep.prepare.text_files import decode, read_blocks


def add_file(
    raw: io.BufferedReader, path: Path, encoder: Encoder, dataset: DatasetWriter
) -> Iterator[None]:
    """Yields after each block, so that the caller can show progress."""
    before = dataset.tokens
    try:
        stream = decode(raw, path)
        if is_jsonl(path):
            for rows in read_rows(stream, path):
                for pieces in encoder.encode_rows(rows):
                    for ids, unsupervised in pieces:
                        dataset.add(ids, unsupervised)
                    dataset.end_document()
                yield
        else:
            for ids in encoder.encode_text(read_blocks(stream, path)):
                dataset.add(ids)
                yield
            dataset.end_document()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path}: is a damaged gzip archive: {error}. Copy it again.") from None
    if dataset.tokens == before:
        raise BadInput(f"{path}: is empty. Put text in it, or leave it out.")


def size_of(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def prepare(model: Path, prefix: str, paths: list[Path]) -> None:
    """Writes the dataset `prefix`, whose folder must exist. An error leaves no new file."""
    with reading(model / "tokenizer.json"):
        encoder = Encoder(model)
    sizes = [size_of(path) for path in paths]
    progress, done = Progress(sum(sizes)), 0
    with ExitStack() as stack:
        stack.callback(progress.clear)
        dataset = DatasetWriter(prefix, encoder.vocab_size, stack)
        for path, size in zip(paths, sizes, strict=True):
            with (
                reading(path),
                tokenizer_errors(f"{path}: cannot be tokenized with {model / 'tokenizer.json'}"),
                path.open("rb") as raw,
            ):
                for _ in add_file(raw, path, encoder, dataset):
                    progress.show(done + raw.tell(), dataset.tokens)
            done += size
        dataset.commit()
    trained = (
        f", {dataset.supervised} of them trained on," if dataset.supervised < dataset.tokens else ""
    )
    counts = f"{dataset.tokens} tokens{trained} in {dataset.documents} documents"
    say(f"prepared {counts}: {prefix}.bin", sys.stdout)
