"""Loads a model's tokenizer.json, and turns the library's faults into errors of one line."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput, Failure, lacks_library, reading


@contextmanager
def tokenizer_errors(what: str) -> Iterator[None]:
    """The library raises a bare Exception, or a PanicException that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        if "ThreadPoolBuildError" in str(error):
            raise Failure(
                f"{what}: no threads could be started. Set TOKENIZERS_PARALLELISM=false."
            ) from None
        raise BadInput(f"{what}: {error}. Download the tokenizer again, or repair it.") from None


def load_tokenizer(file: Path, without: Iterable[str] = ()) -> Any:
    """Returns a tokenizer that neither truncates nor pads, and lacks the parts in `without`."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise lacks_library(error) from None
    if not file.is_file():
        raise BadInput(f"{file}: is missing. Download it, or write it with save_pretrained.")
    spec = read_json(file) | dict.fromkeys(["truncation", "padding", *without])
    with tokenizer_errors(f"{file}: cannot be loaded"):
        return Tokenizer.from_str(json.dumps(spec))


def read_json(file: Path) -> dict[str, Any]:
    """Returns an empty object if the file is missing, or holds another kind of value."""
    try:
        with reading(file):
            value = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file}: is not JSON: {error}. Download it again.") from None
    return value if isinstance(value, dict) else {}
