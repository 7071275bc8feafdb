"""Passes each input file through the reader, the encoder and the dataset's writer."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from lockstep.errors import BadInput, reading
from lockstep.prepare.dataset import DatasetWriter
from lockstep.prepare.encoder import Encoder
from lockstep.prepare.jsonl import is_jsonl, read_rows
from lockstep.prepare.landmarks import Landmark
from lockstep.prepare.progress import Progress
from lockstep.prepare.text_files import PlainText, decode
from lockstep.terminal import say
from lockstep.tokenizer_file import tokenizer_errors


def add_file(
    raw: io.BufferedReader, path: Path, encoder: Encoder, dataset: DatasetWriter
) -> Iterator[None]:
    """Yields after each block, so that the caller can show progress."""
    before = dataset.tokens
    dataset.rows.begin_source(path)
    try:
        stream = decode(raw, path)
        if is_jsonl(path):
            for rows in read_rows(stream, path):
                for line, pieces in zip(
                    [row.line for row in rows], encoder.encode_rows(rows), strict=True
                ):
                    landmarks = [Landmark(0, line)]
                    for ids, unsupervised in pieces:
                        dataset.add(ids, landmarks, unsupervised)
                        landmarks = []
                    dataset.end_document()
                yield
        else:
            for ids, landmarks in encoder.encode_text(PlainText(stream, path)):
                dataset.add(ids, landmarks)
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
