"""Reads Parquet and Arrow tables with pyarrow, a few rows at a time."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lockstep.errors import BadInput
from lockstep.prepare.containers import Container, InputFile, import_pyarrow
from lockstep.prepare.records import (
    COLUMNS,
    NAME_THE_COLUMNS,
    Record,
    are_sufficient,
    column_of,
    keys_found,
)

SLICE_BYTES = 1 << 20
MOST_SLICE_ROWS = 128
# A check of all of a batch's offsets brings the whole batch into memory.
LARGEST_FULLY_CHECKED_BATCH = 1 << 23


def rows_in_a_slice(rows: int, size: int) -> int:
    return max(1, min(MOST_SLICE_ROWS, SLICE_BYTES * rows // max(size, 1)))


def as_json(value: Any, kind: Any) -> Any:
    """Returns a value of the Arrow type `kind` as its row would have had it in a JSON file."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "fields"):
        # A struct has the keys of all rows, and null for those that this row did not have.
        present = (field for field in kind.fields if value[field.name] is not None)
        return {field.name: as_json(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_json(item, kind.value_type) for item in value]
    return value


def stream_batches(reader: Any, data: Any) -> Iterator[Any]:
    """Streams that were joined with cat would otherwise lose all rows but the first one's."""
    yield from reader
    if data.tell() < data.size():
        raise ValueError("it goes on after the end of its stream")


class Table:
    """An open table. `slices` yields record batches, with only the columns that have a meaning."""

    def __init__(self, file: IO[bytes], source: InputFile) -> None:
        arrow = import_pyarrow()
        if source.container is Container.PARQUET:
            from pyarrow import parquet

            # Without these settings a whole row group is read at once, which may be the whole file.
            reader = parquet.ParquetFile(
                file, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
            )
            self.keys: list[str] = reader.schema_arrow.names
            self.slices = self.parquet_slices(reader)
        else:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if source.container is Container.ARROW_FILE:
                reader = arrow.ipc.open_file(arrow.py_buffer(mapping))
                batches: Iterator[Any] = map(reader.get_batch, range(reader.num_record_batches))
            else:
                data = arrow.BufferReader(arrow.py_buffer(mapping))
                reader = arrow.ipc.open_stream(data)
                batches = stream_batches(reader, data)
            self.keys = reader.schema.names
            self.slices = self.arrow_slices(batches, mapping)
        self.used = [key for key in self.keys if column_of(key) in COLUMNS]

    def parquet_slices(self, reader: Any) -> Iterator[Any]:
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            rows = rows_in_a_slice(group.num_rows, group.total_byte_size)
            yield from reader.iter_batches(rows, [index], self.used, use_threads=False)

    def arrow_slices(self, batches: Iterator[Any], mapping: mmap.mmap) -> Iterator[Any]:
        for whole in batches:
            batch = whole.select(self.used)
            batch.validate()
            if batch.nbytes <= LARGEST_FULLY_CHECKED_BATCH:
                batch.validate(full=True)
            rows = rows_in_a_slice(batch.num_rows, batch.nbytes)
            for first in range(0, batch.num_rows, rows):
                yield batch.slice(first, rows)
                mapping.madvise(mmap.MADV_DONTNEED)  # One batch may be the whole file.


def check_columns(table: Table, path: Path) -> None:
    if not are_sufficient(table.keys):
        raise BadInput(
            f"{path}: has no columns to train on. {keys_found(table.keys)} {NAME_THE_COLUMNS}"
        )
    if len(set(map(column_of, table.used))) < len(table.used):
        raise BadInput(f"{path}: has a column twice. {keys_found(table.keys)} Rename one.")


def read_arrow_records(source: InputFile, scratch_folder: Path) -> Iterator[Record]:
    arrow, row = import_pyarrow(), 0
    name = "Parquet table" if source.container is Container.PARQUET else "Arrow table"
    with source.unpacked(scratch_folder) as file:
        try:
            table = Table(file, source)
            check_columns(table, source.path)
            for part in table.slices:
                schema = list(part.schema)
                for values in part.to_pylist():
                    fields = {
                        column_of(field.name): as_json(values[field.name], field.type)
                        for field in schema
                    }
                    row += 1
                    yield Record(fields, table.keys, row, f"{source.path}: row {row}")
        except (arrow.ArrowException, OSError, ValueError, RecursionError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:
                raise
            raise source.damaged(name + f" after row {row}" * (row > 0), error) from None
