"""Datasets of rows, and the same rows padded by hand to one in each sample.

The padded rows train as a plain stream, which the reference cases check against PyTorch. So they
are a reference for packing that shares none of its code.
"""

import json

import numpy as np

from tests.harness import lockstep, set_flags
from tests.token_files import mask, megatron_index


def random_rows(count, longest, seed=0):
    """Each row is its tokens, and how many of them are the prompt."""
    random = np.random.default_rng(seed)
    lengths = random.integers(3, longest + 1, count)
    return [(list(random.integers(1, 256, n)), int(random.integers(1, min(n, 6)))) for n in lengths]


def flags_of(row):
    tokens, prompt = row
    return [0] * prompt + [1] * (len(tokens) - prompt)


def write_rows(prefix, rows):
    np.uint16([token for tokens, _ in rows for token in tokens]).tofile(f"{prefix}.bin")
    prefix.with_suffix(".idx").write_bytes(megatron_index([len(t) for t, _ in rows], np.uint16))
    prefix.with_suffix(".mask").write_bytes(mask(flag for row in rows for flag in flags_of(row)))
    return prefix.with_suffix(".bin")


def write_padded(prefix, rows, length):
    """Each row must have `length` tokens at most."""

    def pad(values):
        return [*values, *[0] * (length - len(values))]

    np.uint16([token for tokens, _ in rows for token in pad(tokens)] + [0]).tofile(f"{prefix}.bin")
    flags = [flag for row in rows for flag in pad(flags_of(row))]
    prefix.with_suffix(".mask").write_bytes(mask([*flags, 0]))
    return prefix.with_suffix(".bin")


def evaluate(job, *settings, flags=()):
    arguments = ["eval", job, "--json", *flags, *set_flags(["device=cpu", *settings])]
    return json.loads(lockstep(*arguments).stdout)


def samples_of(run, step):
    said = lockstep("explain", str(step), "--run-dir", run.folder, "--json").stdout
    return json.loads(said)["samples"]


def assert_trains_as_padded(train, folder, tolerances, *settings):
    """`train(name, *settings)` returns a finished run. Each step has all the rows, in both runs.

    `tolerances` are those of the loss and of the gradient norm.
    """
    rows = random_rows(24, longest=14)
    common = ["steps=3", "inject=[]", "loss_scale.initial=256", "data.shuffle=true"]
    packed = train(
        "packed",
        f"data.train={write_rows(folder / 'rows', rows)}",
        "batch={global: 12, micro: 2}",
        *common,
        *settings,
    )
    padded = train(
        "padded",
        f"data={{train: {write_padded(folder / 'padded', rows, 16)}, sequence_length: 16}}",
        "batch={global: 24, micro: 6}",
        *common,
        *(one for one in settings if one.startswith("precision")),
    )
    for key, tolerance in zip(("loss", "grad_norm"), tolerances, strict=True):
        ours, theirs = ([row[key] for row in run.history()] for run in (packed, padded))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance)
