"""Passes each input file through the reader, the encoder and the dataset's writer."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from lockstep.prepare.dataset import DatasetWriter
from lockstep.prepare.encoder import Encoder
from lockstep.prepare.errors import BadInput
from lockstep.prepare.jsonl import is_jsonl, read_rows
from lockstep.prepare.progress import Progress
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
                for ids, unsupervised in encoder.encode_rows(rows):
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


def prepare(model: Path, prefix: str, paths: list[Path]) -> None:
    """Writes the dataset `prefix`, whose folder must exist. An error leaves no new file."""
    encoder = Encoder(model)
    progress, done = Progress(sum(path.stat().st_size for path in paths)), 0
    with ExitStack() as stack:
        stack.callback(progress.clear)
        dataset = DatasetWriter(prefix, encoder.vocab_size, stack)
        for path in paths:
            with path.open("rb") as raw:
                for _ in add_file(raw, path, encoder, dataset):
                    progress.show(done + raw.tell(), dataset.tokens)
            done += path.stat().st_size
        dataset.commit()
    trained = (
        f", {dataset.supervised} of them trained on," if dataset.supervised < dataset.tokens else ""
    )
    print(
        f"prepared {dataset.tokens} tokens{trained} in {dataset.documents} documents: {prefix}.bin"
    )
