"""Compares a finished run with what PyTorch computed for its case in float64.

It uses only the standard library, since the GPU check runs it on machines with nothing installed.
"""

import json
import math
from array import array
from pathlib import Path
from typing import Any

# The largest relative error of the loss, of the gradient norm, and of a tensor's whole change.
TOLERANCES = {"fp32": (1e-5, 1e-4, 2e-3), "fp16": (5e-4, 5e-3, 3e-2), "bf16": (4e-3, 4e-2, 2e-1)}


def read_fp32(file: Path) -> dict[str, tuple[list[int], "array[float]"]]:
    """The shape and the values of each tensor in a safetensors file."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.read()
    header.pop("__metadata__", None)
    return {
        name: (entry["shape"], array("f", data[slice(*entry["data_offsets"])]))
        for name, entry in header.items()
    }


def differences(
    history: list[dict[str, Any]], export: Path, case: Path, precision: str
) -> list[str]:
    """All that is outside the tolerances. `export` is the run's model folder, in fp32."""
    loss, norm, change = TOLERANCES[precision]
    limits = {"loss": loss, "grad_norm": norm, "clip_coefficient": norm, "learning_rate": 1e-6}
    expected = [json.loads(line) for line in (case / "expected.jsonl").read_text().splitlines()]
    found = [
        f"step {want['step']}: {key} is {row[key]}, not {value}"
        for row, want in zip(history, expected, strict=True)
        for key, value in want.items()
        if row[key] is None or not math.isclose(row[key], value, rel_tol=limits.get(key, 0))
    ]
    ours = read_fp32(export / "model.safetensors")
    initial = read_fp32(case / "model/model.safetensors")
    # A case with an adapter lists only the tensors that change.
    final = initial | read_fp32(case / "final.safetensors")
    if {name: shape for name, (shape, _) in ours.items()} != {
        name: shape for name, (shape, _) in final.items()
    }:
        return [*found, "the export has other tensors or shapes"]
    for name, (_, want) in final.items():
        if want == initial[name][1]:
            if ours[name][1] != want:
                found.append(f"{name} has changed")
            continue
        error = math.dist(ours[name][1], want) / math.dist(initial[name][1], want)
        if not error <= change:
            found.append(f"the change of {name} is off by {error:.2g}")
    return found
