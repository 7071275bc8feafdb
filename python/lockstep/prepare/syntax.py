"""Tells rows from prose by a file's name and first characters, so that no syntax is trained on."""

import json
import re
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.prepare.csv_records import DELIMITERS, Header, find_header, header_with
from lockstep.prepare.json_records import DECODER, is_cut_short
from lockstep.prepare.records import COLUMNS, are_sufficient, column_of

HEAD = 1 << 18  # So many characters at a file's start are examined.
EXAMINED_LINES = 20
JSON_EXTENSIONS = ("json", "jsonl", "jsonlines", "ndjson")  # Not .jl, which is also Julia.
TABLE_DELIMITERS = {"csv": ",", "tsv": "\t"}

# What follows a name's real extension: that of an archive, or a shard's number.
WRAPPING = re.compile(r"(\.(gz|gzip|zst|zstd|\d+)|[-_]\d+(-of-\d+)?)+$")
FIRST_KEY = re.compile(r"""(\[\s*)?\{\s*["']([^"'\n]{1,80})["']\s*:""")
OBJECT_LINE = re.compile(r"""\s*\{\s*["'][^"'\n]{1,80}["']\s*:.*\}\s*+,?\s*+""")
COLUMN_NAME = re.compile(r"(\w[\w.:/#()-]{0,39}( [\w.:/#()-]{1,20}){0,2}(?<!\.))?")
# A table of one column shows itself only by its quotes.
ONE_COLUMN = re.compile(r'(?i)\s*(")?(text|messages|conversations)(?(1)"\n|\n(.*\n)*?")')
FENCED = re.compile(r"\s*```\w*\n((?:(?!```).*\n)*+)(```\s*|.*)")


def extension_of(path: Path) -> str:
    _, dot, extension = WRAPPING.sub("", path.name.lower()).rpartition(".")
    return extension if dot else ""


def begins_with_json(head: str) -> bool:
    """Whether an object or an array stands alone at the start, with no prose after it."""
    text = head.lstrip()
    key = FIRST_KEY.match(text)
    if not key and not re.match(r'\[\s*[\["]', text):
        return False
    is_row = key is not None and column_of(key[2]) in COLUMNS
    try:
        value, end = DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        return is_row or (is_cut_short(error) and (key is not None or len(head) == HEAD))
    except (ValueError, RecursionError):
        return True
    rest_of_line = text[end:].partition("\n")[0]
    if isinstance(value, dict) and are_sufficient(value) and not rest_of_line.strip():
        return True
    return text[end:].lstrip(", \t\n\ufeff")[:1] in ("", "{", "[")


def is_mostly_objects(head: str) -> bool:
    """Finds JSONL whose first line is a title, or is the end of a row that `split` has cut."""
    lines = [line for line in head.split("\n") if line.strip()][:EXAMINED_LINES]
    return 2 * sum(OBJECT_LINE.fullmatch(line) is not None for line in lines) > len(lines)


def is_json(head: str, path: Path) -> bool:
    extension = extension_of(path)
    return extension in JSON_EXTENSIONS or begins_with_json(head) or is_mostly_objects(head)


def is_table(header: Header, whole: bool) -> bool:
    """Prose has a space after each comma, and no steady number of commas on its lines."""
    names = header.names
    if sum(bool(name.strip()) for name in names) < 2:
        return False
    if header.delimiter == "|" and not names[0].strip():  # A table within a Markdown page.
        return False
    sample = header.sample if whole else header.sample[:-1]
    fitting = sum(len(cells) == len(names) for cells in sample)
    is_tight = not header.padded and all(map(COLUMN_NAME.fullmatch, names))
    if are_sufficient(names):
        is_certain = is_tight or all(column_of(name) in COLUMNS for name in names)
        if is_certain:
            return header.titles == 0 or 2 * fitting > len(sample)
        return all(COLUMN_NAME.fullmatch(name.strip()) for name in names) and 0 < fitting == len(
            sample
        )
    return is_tight and header.titles < fitting == len(sample)


def table_header(head: str, path: Path) -> Header | None:
    """Returns None if the file is not a table."""
    if delimiter := TABLE_DELIMITERS.get(extension_of(path)):
        return find_header(head, delimiter)
    if ONE_COLUMN.match(head):
        return header_with(head, ",")
    headers = [header_with(head, delimiter) for delimiter in DELIMITERS]
    tables = [header for header in headers if is_table(header, whole=len(head) < HEAD)]
    return max(tables, key=lambda header: are_sufficient(header.names), default=None)


def refuse_disguises(head: str, path: Path) -> None:
    """Refuses what would pass for prose, and has rows only elsewhere or within."""
    if re.match(r"\s*version https://(git-lfs|hawser)\.github\.com/spec/v\d+\s", head):
        raise BadInput(f"{path}: is a Git LFS pointer, not the data. Run `git lfs pull` beside it.")
    fenced = FENCED.fullmatch(head)
    if fenced and (is_json(fenced[1], path) or table_header(fenced[1], path)):
        raise BadInput(f"{path}: has rows within a Markdown code fence. Remove the lines of ```.")
