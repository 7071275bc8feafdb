"""How the memory of `lockstep prepare` grows with the rows, in each format."""

import csv
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.processes import Programs, finish, started
from bench.rounds import NOISE, Figures, Results, Target

ROWS = (5_000, 50_000)
FILES = (
    "text.txt",
    "pairs.jsonl",
    "pairs.jsonl.gz",
    "pairs.jsonl.zst",
    "pairs.json",
    "pairs.csv",
    "pairs.parquet",
    "pairs.parquet.gz",
    "pairs.arrow",
    "pairs.arrows",
    "chats.jsonl",
    "tokens.npy",
)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = Path(__file__).parents[1] / "examples/demo/opticks.txt"


def write_tables(folder: Path, pairs: list[dict[str, str]]) -> None:
    """Each is one row group or one batch, which a plain reader would load whole."""
    import pyarrow
    from pyarrow import ipc, parquet

    table = pyarrow.Table.from_pylist(pairs)
    parquet.write_table(table, folder / "pairs.parquet", row_group_size=len(pairs))
    for name, new_writer in [("pairs.arrow", ipc.new_file), ("pairs.arrows", ipc.new_stream)]:
        with new_writer(folder / name, table.schema) as writer:
            writer.write_table(table)
    with pyarrow.CompressedOutputStream(str(folder / "pairs.jsonl.zst"), "zstd") as packed:
        packed.write((folder / "pairs.jsonl").read_bytes())


def write_files(folder: Path, rows: int) -> None:
    """A prompt and a completion have 40 words each."""
    import numpy

    words, generator = WORDS.read_text().split(), random.Random(0)
    pairs = [
        {key: " ".join(generator.choices(words, k=40)) for key in ("prompt", "completion")}
        for _ in range(rows)
    ]
    chats = [{"instruction": pair["prompt"], "output": pair["completion"]} for pair in pairs]
    objects: dict[str, list[Any]] = {"pairs.jsonl": pairs, "chats.jsonl": chats}
    for name, values in objects.items():
        (folder / name).write_text("".join(json.dumps(value) + "\n" for value in values))
    (folder / "pairs.json").write_text(json.dumps(pairs))
    (folder / "text.txt").write_text("\n".join(" ".join(pair.values()) for pair in pairs))
    with (folder / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([pairs[0].keys(), *(pair.values() for pair in pairs)])
    numpy.save(folder / "tokens.npy", numpy.arange(rows * 1000, dtype=numpy.int32) % 49152)
    write_tables(folder, pairs)
    for name in ("pairs.jsonl", "pairs.parquet"):
        with (folder / name).open("rb") as plain, gzip.open(folder / f"{name}.gz", "wb", 1) as out:
            shutil.copyfileobj(plain, out)


def prepare(programs: Programs, tokenizer: str, file: Path) -> Figures:
    command = [programs.product("lockstep"), "prepare", file, "--model", tokenizer]
    command += ["--out", file.with_name("dataset"), "--force"]
    environment = {"LOCKSTEP_PYTHON": shipped_python()}
    start = time.perf_counter()
    with started(*command, environment=environment) as process:
        return {"peak MiB": finish(process)[1], "seconds": time.perf_counter() - start}


@cache
def shipped_python() -> str:
    """This Python has PyTorch, which transformers would import."""
    script = "source tools/setup.sh && tokenizer_python"
    folder = subprocess.check_output(["bash", "-c", script], cwd=WORDS.parents[2], text=True)
    return f"{folder.strip()}/bin/python3"


def run(programs: Programs, rounds: int) -> None:
    """Peak memory of `lockstep prepare`, for some rows and for ten times as many."""
    from huggingface_hub import snapshot_download

    tokenizer = snapshot_download(TOKENIZER, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    with tempfile.TemporaryDirectory() as scratch:
        folders = {rows: Path(scratch, str(rows)) for rows in ROWS}
        for rows, folder in folders.items():
            folder.mkdir()
            # A child's peak memory starts at its parent's, so this process must stay small.
            subprocess.run([sys.executable, "-m", __name__, folder, str(rows)], check=True)
        for name in FILES:
            contenders = {
                f"{name}, {rows} rows": partial(prepare, programs, tokenizer, folder / name)
                for rows, folder in folders.items()
            }
            few, many = contenders
            results = Results(contenders, rounds)
            results.table("peak MiB", few, {many: Target(most=1.1)})
            results.table("seconds", few, {many: Target(most=10 * NOISE)})


if __name__ == "__main__":
    write_files(Path(sys.argv[1]), int(sys.argv[2]))
