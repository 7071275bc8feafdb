"""Reads CSV and TSV files, whose header names their columns."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from lockstep.errors import BadInput
from lockstep.prepare.notices import Notices
from lockstep.prepare.records import (
    COLUMNS,
    LONGEST_ROW,
    NAME_THE_COLUMNS,
    TOO_LONG,
    Record,
    are_sufficient,
    column_of,
    keys_found,
)
from lockstep.prepare.text_files import check_text

DELIMITERS = ",\t;|"
EXAMINED_RECORDS = 20
QUOTE_IT = (
    "Put each field that has a separator, a quote or a line end in quotes, and double its own."
)


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    titles: int  # So many records that are not blank come before it.
    padded: bool  # A space follows each delimiter, and is no part of the next field.
    sample: list[list[str]]  # Some of the records that follow it.


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def first_records(head: str, delimiter: str, padded: bool) -> list[list[str]]:
    csv.field_size_limit(LONGEST_ROW)
    records: list[list[str]] = []
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=padded)
    with suppress(csv.Error):
        records.extend(islice((cells for cells in reader if not is_blank(cells)), EXAMINED_RECORDS))
    return records


def header_with(head: str, delimiter: str) -> Header:
    """Returns the first record with several cells, since a spreadsheet may begin with a title."""
    records = first_records(head, delimiter, padded=False) or [[]]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
    titles = next((index for index, cells in enumerate(filled) if cells > 1), 0)
    if are_sufficient(records[0]):
        titles = 0
    later_names = [name for name in records[titles][1:] if name]
    padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    if padded:
        records = first_records(head, delimiter, padded=True)
    return Header(records[titles], delimiter, titles, padded, records[titles + 1 :])


def find_header(head: str, usual_delimiter: str) -> Header:
    """Chooses the delimiter that gives usable columns, and among those the most columns."""
    headers = [header_with(head, delimiter) for delimiter in usual_delimiter + DELIMITERS]
    return max(headers, key=lambda one: (are_sufficient(one.names), -one.titles, len(one.names)))


def read_cells(stream: IO[str], path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields each record that is not blank, with its first line."""
    first_line, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := stream.readline(LONGEST_ROW + 2):
            # Files that were joined with cat keep their byte order marks.
            line = line if size else line.lstrip("\ufeff")
            size += len(line)
            if size - line.endswith("\n") > LONGEST_ROW:
                raise BadInput(f"{path}:{first_line}: {TOO_LONG} Or close its last quote.")
            yield check_text(line, path, reader.line_num + 1)

    reader = csv.reader(
        lines(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )
    try:
        for cells in reader:
            if not is_blank(cells):
                yield first_line, cells
            first_line, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise BadInput(f"{path}:{first_line}: has a stray quote: {error}. {QUOTE_IT}") from None


def check_header(names: list[str], place: str) -> None:
    if not are_sufficient(names):
        raise BadInput(
            f"{place}: is a table's header, with no columns to train on. {keys_found(names)} "
            f'{NAME_THE_COLUMNS} To train on the file as it is, put it in the "text" of a JSON row.'
        )
    columns = [column_of(name) for name in names]
    for column in sorted(COLUMNS):
        if columns.count(column) > 1:
            raise BadInput(f'{place}: has several columns "{column}". Rename all but one.')


def read_csv_records(
    stream: IO[str], path: Path, header: Header, notices: Notices
) -> Iterator[Record]:
    records = islice(read_cells(stream, path, header), header.titles, None)
    names: list[str] = []
    width = 0
    for line, cells in records:
        place = f"{path}:{line}"
        if not names:
            check_header(cells, place)
            names = cells
            width = max(index for index, name in enumerate(names) if name.strip()) + 1
            notices.place = place
            if header.titles:
                notices.give("is the table's header, so the lines above it are passed over.")
            if header.padded:
                notices.give("has a space after each separator, so no field starts with a space.")
            continue
        if len(cells) < width or not is_blank(cells[width:]):
            raise BadInput(
                f"{place}: has {len(cells)} fields, and the header has {width}. {QUOTE_IT}"
            )
        if cells != names or width == 1:  # Files that were joined with cat repeat their header.
            columns = zip(map(column_of, names), cells, strict=False)
            fields = {column: cell or None for column, cell in columns if column in COLUMNS}
            yield Record(fields, names, line, place)
