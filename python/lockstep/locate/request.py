"""Reads and checks the request."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput, reading


@dataclass(frozen=True)
class Dataset:
    path: Path
    token_bytes: int
    header_bytes: int


@dataclass(frozen=True)
class Sample:
    dataset: Dataset
    tokens: range


@dataclass(frozen=True)
class Request:
    model: Path
    samples: list[Sample]


def field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def path_field(value: Any, key: str, place: str) -> Path:
    text = field(value, key)
    if not isinstance(text, str) or "\0" in text:
        raise BadInput(f'{place}: has no path "{key}". Add it.')
    # The path's bytes are those in the request, whatever the locale's encoding is.
    return Path(os.fsdecode(text.encode(errors="surrogateescape")))


def integer_field(value: Any, key: str, least: int, place: str) -> int:
    number = field(value, key)
    if type(number) is not int or number < least:
        raise BadInput(f'{place}: has no integer "{key}" of at least {least}. Add it.')
    return number


def parse_sample(value: Any, place: str) -> Sample:
    token_bytes = integer_field(value, "token_bytes", 2, place)
    if token_bytes not in (2, 4):
        raise BadInput(f'{place}: has {token_bytes} as "token_bytes". Use 2 or 4.')
    header_bytes = integer_field(value, "header_bytes", 0, place)
    first = integer_field(value, "first_token", 0, place)
    count = integer_field(value, "tokens", 1, place)
    dataset = Dataset(path_field(value, "dataset", place), token_bytes, header_bytes)
    return Sample(dataset, range(first, first + count))


def read_request(path: Path) -> Request:
    try:
        with reading(path):
            value = json.loads(path.read_bytes().decode(errors="surrogateescape"))
        samples = field(value, "samples")
        if not isinstance(samples, list):
            raise BadInput(f'{path}: has no list "samples". Add it.')
        return Request(
            path_field(value, "model", str(path)),
            [parse_sample(item, f"{path}: sample {index}") for index, item in enumerate(samples)],
        )
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: is not JSON in UTF-8: {error}. Write it again.") from None
