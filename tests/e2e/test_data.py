"""Token files, masks and validation."""

import json
import resource

import numpy as np
import pytest

from tests.harness import (
    REFERENCE,
    Run,
    assert_matches_case,
    children_of,
    lockstep,
    peak_bytes,
    set_flags,
)
from tests.token_files import llmc, mask, megatron_index

WORDS = list((REFERENCE / "words.txt").read_bytes())


def write_megatron(prefix, tokens, dtype=np.uint16):
    prefix.with_suffix(".bin").write_bytes(np.array(tokens, dtype).tobytes())
    prefix.with_suffix(".idx").write_bytes(megatron_index([7, 0, len(tokens) - 7], dtype))


def test_files_of_every_format_join_into_one_stream(run, tmp_path):
    write_megatron(tmp_path / "a1", WORDS[:100])
    write_megatron(tmp_path / "a2", WORDS[100:301], np.int32)
    write_megatron(tmp_path / "prefix", WORDS[301:700])
    (tmp_path / "c1.bin").write_bytes(llmc(WORDS[700:1003], np.uint16))
    (tmp_path / "c2.BIN").write_bytes(llmc(WORDS[1003:1500], np.uint32))
    (tmp_path / "c3.bin").write_bytes(np.uint16(WORDS[1500:]).tobytes())
    files = [str(tmp_path / name) for name in ("a?.*", "prefix", "c*")]
    assert_matches_case(run.train(f"data.train={json.dumps(files)}"), REFERENCE / "gpt2", "fp32")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("d.idx", lambda good: good[:20], "is cut short"),
        ("d.idx", lambda good: good[:-1], "d.idx: is damaged"),
        (
            "d.idx",
            lambda good: good[:18] + b"\xff" * 8 + good[26:],
            "18446744073709551615 sequences",
        ),
        ("d.idx", lambda good: good[:34] + b"\x08" + good[35:], "sequence 1 does not follow"),
        ("d.idx", lambda good: good[:17] + b"\x07" + good[18:], "tokens of type 7"),
        ("d.bin", lambda good: good[:-2], "d.bin: is cut or damaged"),
        ("d.bin", lambda good: good[:7] + b"\x7f" + good[8:], "token 3 is 32"),
        ("d.mask", lambda good: good[:-1], "d.mask: covers"),
    ],
)
def test_a_damaged_dataset_is_refused_under_a_memory_cap(run, tmp_path, name, spoil, message):
    write_megatron(tmp_path / "d", WORDS)
    (tmp_path / "d.mask").write_bytes(mask([1] * len(WORDS)))
    (tmp_path / name).write_bytes(spoil((tmp_path / name).read_bytes()))
    assert (
        message
        in lockstep(
            *run.arguments(f"data.train={tmp_path}/d.idx"), expect=2, preexec_fn=cap_memory
        ).stderr
    )


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))


@pytest.mark.parametrize("start", [b"\xff" * 8, b"\0\0\0\x10\0\0\0\0", b'\x40\0\0\0\0\0\0\0{"a":['])
def test_corrupt_weights_are_refused_under_a_memory_cap(run, case, start):
    file = case / "model/model.safetensors"
    file.write_bytes(start + file.read_bytes()[len(start) :])
    assert (
        str(file)
        in lockstep(
            *run.arguments(f"model.from={file.parent}"), expect=2, preexec_fn=cap_memory
        ).stderr
    )


def test_memory_does_not_grow_with_the_corpus(tmp_path, spawn):
    def peaks(size):
        with (tmp_path / f"{size}.bin").open("wb") as file:
            file.truncate(size)
        run = Run(tmp_path / str(size))
        train = spawn(
            "lockstep",
            *run.arguments(
                f"data.train={file.name}",
                "data.shuffle=true",
                "batch={global: 64, micro: 8}",
                "steps=99999",
            ),
        )
        run.wait_for_step(30)
        found = [peak_bytes(pid) for pid in children_of(train)]
        train.kill()
        return found

    assert peaks(1 << 30) == pytest.approx(peaks(1 << 20), abs=8 << 20)


def test_the_loss_is_the_mean_over_the_global_batchs_supervised_tokens(tmp_path):
    """All of step 1 is in one sample, so it equals a batch of that sample alone."""
    write_megatron(tmp_path / "d", WORDS)
    (tmp_path / "d.mask").write_bytes(mask([0] + [1] * 24 + [0] * (len(WORDS) - 25)))
    job = [
        "steps=2",
        "inject=[]",
        "precision=fp16",
        "loss_scale={initial: 256, growth_interval: 2}",
    ]
    masked = (
        Run(tmp_path / "masked")
        .train(*job, f"data.train={tmp_path}/d", "parallel={data: 2, pipeline: 2}", "steps=3")
        .history()
    )
    alone = Run(tmp_path / "alone").train(*job, "batch.global=1").history()
    for key in ("loss", "grad_norm"):
        assert masked[0][key] == pytest.approx(alone[0][key], rel=1e-3)
    assert [(row.get("reason"), row["loss_scale"]) for row in masked] == [
        (None, 256),
        *[("no_tokens", 256)] * 2,
    ]


@pytest.mark.parametrize("layout", ["{}", "{tensor: 2, pipeline: 2}", "{data: 2, zero: 3}"])
def test_validation_changes_no_bit_and_agrees_with_training_and_eval(run, tmp_path, layout):
    """The validation data is the first three samples, which do not fill a batch."""
    (tmp_path / "held.txt").write_bytes(bytes(WORDS[:80]))
    job = [f"parallel={layout}", f"data.validation={tmp_path}/held.txt", "validation.every_steps=5"]
    rows, weights = run.train(*job).bits()
    losses = {row["step"]: row.pop("validation_loss") for row in rows if "validation_loss" in row}
    assert list(losses) == [5, 10, 14]
    assert (rows, weights) == Run(tmp_path / "plain").train(job[0]).bits()

    as_a_step = Run(tmp_path / "step").train(
        f"model.from={run.export()}", "batch.global=3", "steps=1"
    )
    assert losses[14] == pytest.approx(as_a_step.history()[0]["loss"], rel=1e-6)
    result = json.loads(
        lockstep(
            "eval", run.job, "--run-dir", run.folder, "--json", *set_flags([*job, "device=cpu"])
        ).stdout
    )
    assert (result["step"], result["tokens"], result["loss"]) == (14, 72, losses[14])
