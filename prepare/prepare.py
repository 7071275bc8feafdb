"""Turns text and JSONL into a Megatron dataset, with a model's tokenizer.

`lockstep prepare` carries this program, and runs it with these arguments: the model's folder, the
dataset's prefix, and the input files. Its memory does not grow with them.
"""

import codecs
import gzip
import io
import json
import os
import signal
import struct
import sys
import tempfile
import time
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

BLOCK = 1 << 18  # Characters that are tokenized at a time.
CONTEXT = 1 << 11  # On each side of a cut in a long text, so that the cut changes no token.
LONGEST_ROW = 1 << 24
LONGEST_SEQUENCE = 1 << 30
MARKS = [
    (codecs.BOM_UTF32_LE, "in UTF-32"),
    (codecs.BOM_UTF32_BE, "in UTF-32"),
    (codecs.BOM_UTF16_LE, "in UTF-16"),
    (codecs.BOM_UTF16_BE, "in UTF-16"),
    (b"PK\x03\x04", "a zip archive"),
    (b"\xfd7zXZ", "an xz archive"),
    (b"\x28\xb5\x2f\xfd", "a zstd archive"),
    (b"BZh91AY", "a bzip2 archive"),
    (b"PAR1", "a Parquet table"),
    (b"%PDF-", "a PDF document"),
]


class BadInput(Exception):
    """Names the place, the cause and the remedy."""


@dataclass
class Row:
    text: str
    prompt_length: int = 0  # These characters are not trained on.


class Progress:
    """A bar on a terminal, and a line every half minute in a log."""

    def __init__(self, total: int) -> None:
        self.total = max(total, 1)
        self.terminal = sys.stderr.isatty()
        self.shown = time.monotonic()

    def show(self, done: int, tokens: int) -> None:
        if time.monotonic() - self.shown < (0.1 if self.terminal else 30):
            return
        self.shown = time.monotonic()
        bar = f"[{'#' * (30 * done // self.total):30}] {done / self.total:4.0%}  {tokens:,} tokens"
        print(bar, end="\r" if self.terminal else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        print("\x1b[K" if self.terminal else "", end="", file=sys.stderr)


def decode(raw: io.BufferedReader, path: Path) -> io.TextIOWrapper:
    """Undoes gzip, a byte order mark and CRLF. A bad byte becomes a lone surrogate."""
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    start = stream.peek(16)
    for mark, name in MARKS:
        if start.startswith(mark):
            raise BadInput(f"{path}: is {name}. Save it as UTF-8, plain or gzipped.")
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def check_text(text: str, path: Path, line: int) -> str:
    """`line` is the one that the text starts on."""
    if (at := text.find("\0")) >= 0:
        cause = "has a NUL byte, so it is in UTF-16 or is not text"
    else:
        try:
            text.encode()
            return text
        except UnicodeEncodeError as error:
            at = error.start
            cause = f"has the byte {ord(text[at]) & 0xFF:#x}, so it is not UTF-8, "
            cause += "but perhaps Latin-1 or Windows-1252"
    line += text.count("\n", 0, at)
    raise BadInput(f"{path}:{line}: {cause}. Save it as UTF-8.")


def read_blocks(stream: IO[str], path: Path) -> Iterator[str]:
    """The text with no blank lines at either end, and with one last newline."""
    line, held, begun = 1, 0, False
    while block := check_text(stream.read(BLOCK), path, line):
        line += block.count("\n")
        block = block if begun else block.lstrip("\n")
        if body := block.rstrip("\n"):
            yield "\n" * held + body
            held, begun = 0, True
        held += len(block) - len(body)
    if begun:
        yield "\n"


def parse_row(line: str, place: str) -> Row:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        raise BadInput(
            f"{place}: is not JSON: {cause}. Put one whole object on each line."
        ) from None
    fields = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    is_pair = "completion" in fields or ("prompt" in fields and "text" not in fields)
    keys = ["prompt", "completion"] if is_pair else ["text"]
    for key in keys:
        if not isinstance(fields.get(key), str):
            raise BadInput(
                f'{place}: has no string "{key}". '
                'A row is {"text": ...}, or {"prompt": ..., "completion": ...}.'
            )
    text = "".join(fields[key] for key in keys)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{place}: has half of a surrogate pair. Repair that \\u escape.") from None
    return Row(text, len(fields["prompt"]) if len(keys) == 2 else 0)


def read_rows(stream: IO[str], path: Path) -> Iterator[list[Row]]:
    """In batches. Blank lines and rows with no text are passed over."""
    batch: list[Row] = []
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise BadInput(
                f"{path}:{number}: is over the limit of {LONGEST_ROW} characters. Split it."
            )
        # Files that were joined with cat keep their byte order marks.
        line = check_text(line, path, number).lstrip("\ufeff").strip()
        if line and (row := parse_row(line, f"{path}:{number}")).text:
            batch.append(row)
            size += len(row.text) + 64
        if size >= BLOCK:
            yield batch
            batch, size = [], 0
    yield batch


class Encoder:
    """A document is the tokenizer's opening tokens if it has any, its text, and the end token."""

    def __init__(self, folder: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise BadInput(
                f"{sys.executable} lacks the tokenizers library. "
                "Use what ./dev install gives, or set LOCKSTEP_PYTHON."
            ) from None
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise BadInput(f"{file}: is missing. Download it, or write it with save_pretrained.")
        spec = read_json(file)
        try:
            whole = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
            # The post-processor would also trim the offsets, which must cover every character.
            self.tokenizer = Tokenizer.from_str(
                json.dumps(spec | dict.fromkeys(["truncation", "padding", "post_processor"]))
            )
        except Exception as error:
            raise BadInput(f"{file}: cannot be loaded: {error}. Download it again.") from None
        probe = whole.encode("a")
        self.opening: list[int] = probe.ids[
            : probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        ]
        self.end = self.find_end(folder)
        self.size: int = max(self.end, *self.tokenizer.get_vocab().values()) + 1

    def find_end(self, folder: Path) -> int:
        token = read_json(folder / "tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        end = self.tokenizer.token_to_id(token) if isinstance(token, str) else None
        if end is None:
            end = read_json(folder / "config.json").get("eos_token_id")
            end = end[0] if isinstance(end, list) and end else end
        if not isinstance(end, int) or not 0 <= end < 1 << 31:
            raise BadInput(
                f"{folder / 'config.json'}: has no eos_token_id, to end each document with. Add it."
            )
        return end

    def rows(self, rows: list[Row]) -> Iterator[tuple[list[int], int]]:
        """Each document, and how many of its first tokens are not trained on."""
        for row, encoding in zip(
            rows, self.tokenizer.encode_batch([row.text for row in rows]), strict=True
        ):
            prompt = (
                sum(end <= row.prompt_length for _, end in encoding.offsets)
                if row.prompt_length
                else 0
            )
            # A chat template may have written these two already.
            ids = encoding.ids
            opening = [] if ids[: len(self.opening)] == self.opening else self.opening
            end = [] if self.end in ids[max(prompt, len(ids) - 2) :] else [self.end]
            yield [*opening, *ids, *end], len(opening) + prompt if row.prompt_length else 0

    def long_text(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """One document, in pieces. Windows overlap, and each starts where a token does."""
        window, done, opening = "", 0, self.opening
        for block in blocks:
            window += block
            if len(window) < BLOCK:
                continue
            encoding = self.tokenizer.encode(window)
            starts = [start for start, _ in encoding.offsets]
            cut = max((start for start in starts if start <= len(window) - CONTEXT), default=0)
            if cut <= done:
                continue
            yield opening + [
                token
                for token, start in zip(encoding.ids, starts, strict=True)
                if done <= start < cut
            ]
            kept = max((start for start in starts if start <= cut - CONTEXT), default=0)
            window, done, opening = window[kept:], cut - kept, []
        if window:
            encoding = self.tokenizer.encode(window)
            rest = [
                token
                for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
                if start >= done
            ]
            yield [*opening, *rest, self.end]


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file}: is not JSON: {error}. Download it again.") from None
    return value if isinstance(value, dict) else {}


class Dataset:
    """Its files appear under their names only when it is whole."""

    def __init__(self, prefix: str, vocabulary: int, stack: ExitStack) -> None:
        self.prefix = prefix
        self.code = "H" if vocabulary <= 1 << 16 else "i"
        self.tokens = self.supervised = self.documents = self.open_length = 0
        self.files: dict[str, IO[bytes]] = {}
        for kind in ("mask", "idx", "bin"):
            partial = Path(f"{prefix}.{kind}.partial")
            stack.callback(partial.unlink, missing_ok=True)
            self.files[kind] = stack.enter_context(partial.open("wb"))
        self.lengths = stack.enter_context(tempfile.TemporaryFile(dir=Path(prefix).parent))  # noqa: SIM115
        self.files["mask"].write(b"LOCKMASK" + struct.pack("<Q", 1))

    def add(self, ids: list[int], unsupervised: int = 0) -> None:
        if self.open_length + len(ids) > LONGEST_SEQUENCE:
            self.end_document()
        self.files["bin"].write(array(self.code, ids))
        self.files["mask"].write(bytes(unsupervised).ljust(len(ids), b"\1"))
        self.tokens += len(ids)
        self.supervised += len(ids) - unsupervised
        self.open_length += len(ids)

    def end_document(self) -> None:
        self.lengths.write(struct.pack("<i", self.open_length))
        self.documents += 1
        self.open_length = 0

    def read_lengths(self) -> Iterator["array[int]"]:
        self.lengths.seek(0)
        return (array("i", block) for block in iter(lambda: self.lengths.read(BLOCK), b""))

    def write_index(self) -> None:
        index, width = self.files["idx"], array(self.code).itemsize
        index.write(
            b"MMIDIDX\0\0"
            + struct.pack("<QBQQ", 1, 8 if width == 2 else 4, self.documents, self.documents + 1)
        )
        index.writelines(self.read_lengths())
        offset = 0
        for lengths in self.read_lengths():
            *offsets, offset = accumulate((length * width for length in lengths), initial=offset)
            index.write(array("q", offsets))
        for first in range(0, self.documents + 1, BLOCK):
            index.write(array("q", range(first, min(first + BLOCK, self.documents + 1))))

    def commit(self) -> None:
        """The .bin file comes last, since without the others it would pass for another format."""
        self.write_index()
        for kind in reversed(self.files):
            Path(f"{self.prefix}.{kind}").unlink(missing_ok=True)
        for kind, file in self.files.items():
            if kind != "mask" or self.supervised < self.tokens:
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, f"{self.prefix}.{kind}")


def add_file(
    raw: io.BufferedReader, path: Path, encoder: Encoder, dataset: Dataset
) -> Iterator[None]:
    """Yields as it goes."""
    before = dataset.tokens
    try:
        stream = decode(raw, path)
        if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
            for rows in read_rows(stream, path):
                for ids, unsupervised in encoder.rows(rows):
                    dataset.add(ids, unsupervised)
                    dataset.end_document()
                yield
        else:
            for ids in encoder.long_text(read_blocks(stream, path)):
                dataset.add(ids)
                yield
            dataset.end_document()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path}: is a damaged gzip archive: {error}. Copy it again.") from None
    if dataset.tokens == before:
        raise BadInput(f"{path}: is empty. Put text in it, or leave it out.")


def prepare(model: Path, prefix: str, paths: list[Path]) -> None:
    encoder = Encoder(model)
    progress, done = Progress(sum(path.stat().st_size for path in paths)), 0
    with ExitStack() as stack:
        stack.callback(progress.clear)
        dataset = Dataset(prefix, encoder.size, stack)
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


def main(model: str, prefix: str, *paths: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(Path(model), prefix, [Path(path) for path in paths])
    except (BadInput, OSError, KeyboardInterrupt) as error:
        print(f"lockstep: {str(error) or 'interrupted'}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
