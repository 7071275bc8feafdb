"""Passes each input file through its reader, the encoder and the dataset's writer."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from lockstep.errors import BadInput, BadRow, reading
from lockstep.prepare.arrow_records import read_arrow_records
from lockstep.prepare.chats import ChatRenderer
from lockstep.prepare.containers import Container, InputFile
from lockstep.prepare.csv_records import read_csv_records
from lockstep.prepare.dataset import DatasetWriter
from lockstep.prepare.encoder import Encoder
from lockstep.prepare.examples import Example
from lockstep.prepare.json_records import read_json_records
from lockstep.prepare.landmarks import Landmark
from lockstep.prepare.meta import Meta, tokenizer_digest
from lockstep.prepare.notices import Notices
from lockstep.prepare.progress import Progress
from lockstep.prepare.records import Record
from lockstep.prepare.rows import Chat, read_row
from lockstep.prepare.syntax import HEAD, is_json, refuse_disguises, table_header
from lockstep.prepare.text_files import PlainText, decode
from lockstep.prepare.token_shards import highest_token, read_shard
from lockstep.terminal import say
from lockstep.tokenizer_file import tokenizer_errors

BATCH_BYTES = 1 << 18  # A batch of rows is tokenized at once, and ends with the row that fills it.
ROW_OVERHEAD = 64  # Each row counts as so many more bytes, which limits a batch of tiny rows.


class Converter:
    """Adds files that need a tokenizer. Its methods yield now and then, so that progress shows."""

    def __init__(self, encoder: Encoder, dataset: DatasetWriter) -> None:
        self.encoder, self.dataset = encoder, dataset
        self.notices = Notices()
        self.chat_end_tokens: Counter[int] = Counter()

    @cached_property
    def chats(self) -> ChatRenderer:
        renderer = ChatRenderer(self.encoder.model, self.notices)
        self.chat_end_tokens = renderer.end_tokens
        return renderer

    def end_tokens(self) -> list[int]:
        return [id for id, _ in (self.chat_end_tokens + self.encoder.end_tokens).most_common()]

    def example_of(self, record: Record) -> Example | None:
        self.notices.place = record.place
        try:
            row = read_row(record, self.notices)
            record.fields.clear()  # The reader's generator would keep a long row in memory.
            if isinstance(row, Chat):
                return self.chats.render(row)
            return Example(row.text, row.prompt) if row else None
        except BadRow as error:
            raise BadInput(f"{record.place}: {error}") from None

    def add_batch(self, rows: list[int], examples: list[Example]) -> None:
        """Empties both lists, so that a long row never meets the next in memory."""
        self.dataset.has_prompts |= any(example.has_prompt() for example in examples)
        for row, pieces in zip(rows, self.encoder.encode_examples(examples), strict=True):
            landmarks = [Landmark(0, row)]
            for ids, mask in pieces:
                self.dataset.add(ids, landmarks, mask)
                landmarks = []
            self.dataset.end_document()
        rows.clear()
        examples.clear()

    def add_records(self, records: Iterator[Record]) -> Iterator[None]:
        rows: list[int] = []
        examples: list[Example] = []
        size = 0
        for record in records:
            if example := self.example_of(record):
                rows.append(record.row)
                examples.append(example)
                size += len(example.text[:BATCH_BYTES].encode()) + ROW_OVERHEAD
            del example
            if size >= BATCH_BYTES:
                self.add_batch(rows, examples)
                size = 0
                yield
        self.add_batch(rows, examples)

    def add_text(self, text: PlainText) -> Iterator[None]:
        for ids, landmarks in self.encoder.encode_text(text):
            self.dataset.add(ids, landmarks)
            yield
        self.dataset.end_document()

    def add_file(self, source: InputFile) -> Iterator[None]:
        path = source.path
        if source.container is not Container.TEXT:
            yield from self.add_records(read_arrow_records(source, self.dataset.output.folder))
            return
        with source.open() as stream:
            head = decode(stream).read(HEAD)
        refuse_disguises(head, path)
        with source.open() as stream:
            if is_json(head, path):
                yield from self.add_records(read_json_records(decode(stream), path))
            elif header := table_header(head, path):
                yield from self.add_records(
                    read_csv_records(decode(stream), path, header, self.notices)
                )
            else:
                yield from self.add_text(PlainText(decode(stream), path))


def add_shard(source: InputFile, dataset: DatasetWriter) -> Iterator[None]:
    last_row = 1
    for row, tokens in read_shard(source):
        if row != last_row:
            dataset.end_document()
        dataset.add(tokens.astype(dataset.typecode).tobytes(), [Landmark(0, row)])
        last_row = row
        yield
    dataset.end_document()


def add_sources(
    sources: list[InputFile],
    dataset: DatasetWriter,
    converter: Converter | None,
    progress: Progress,
) -> None:
    done = 0
    for source in sources:
        before = dataset.tokens
        dataset.rows.begin_source(source.path)
        with ExitStack() as errors:
            errors.enter_context(reading(source.path))
            if converter is None or source.container is Container.NPY:
                steps = add_shard(source, dataset)
            else:
                failure = f"{source.path}: cannot be tokenized with {converter.encoder.file}"
                errors.enter_context(tokenizer_errors(failure))
                steps = converter.add_file(source)
            for _ in steps:
                progress.show(done + source.bytes_read(), dataset.tokens)
        if dataset.tokens == before:
            raise BadInput(f"{source.path}: is empty. Put text in it, or leave it out.")
        done += source.size


def prepare(model: Path, prefix: str, paths: list[Path]) -> None:
    """Writes the dataset `prefix`, whose folder must exist. An error leaves no new file."""
    sources, highest = [], 0
    for path in paths:
        with reading(path):
            sources.append(InputFile(path))
            if sources[-1].container is Container.NPY:
                highest = max(highest, highest_token(sources[-1]))
    meta, encoder = Meta(), None
    if any(source.container is not Container.NPY for source in sources):
        with reading(model / "tokenizer.json"):
            meta.tokenizer = tokenizer_digest(model)
            encoder = Encoder(model)
        meta.tokenizer_tokens = encoder.tokenizer_tokens
        highest = max(highest, encoder.highest_token)
    progress = Progress(sum(source.size for source in sources))
    with ExitStack() as stack:
        stack.callback(progress.clear)
        dataset = DatasetWriter(prefix, highest + 1, stack)
        converter = Converter(encoder, dataset) if encoder else None
        add_sources(sources, dataset, converter, progress)
        for path in paths:
            meta.add_input(path)
        meta.tokens, meta.has_prompts = dataset.tokens, dataset.has_prompts
        meta.end_tokens = converter.end_tokens() if converter else []
        dataset.commit(meta.encode())
    trained = f", {dataset.supervised} of them trained on," if dataset.has_prompts else ""
    counts = f"{dataset.tokens} tokens{trained} in {dataset.documents} documents"
    say(f"prepared {counts}: {prefix}.bin", sys.stdout)
