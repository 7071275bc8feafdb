"""Each family's reference case against PyTorch. test_layouts.py does the same for GPT-2."""

import json

import pytest

from tests.harness import FAMILIES, REFERENCE, Run, assert_matches_case


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "layout",
    [
        "{}",
        "{tensor: 2, pipeline: 2, data: 2, zero: 1}",
        "{tensor: 4}",
        "{tensor: 4, data: 2, zero: 3, recompute: true}",
    ],
)
def test_every_layout_matches_pytorch(tmp_path, family, precision, layout):
    """With tensor 4, two ranks share each KV head."""
    run = Run(tmp_path / "run", REFERENCE / family / "job.json").train(
        f"precision={precision}",
        f"parallel={layout}",
        "loss_scale.initial=1024",
        "audit.every_steps=3",
    )
    assert_matches_case(run, REFERENCE / family, precision)
    assert not run.recoveries()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_names_the_class_that_transformers_loads(tmp_path, family):
    run = Run(tmp_path / "run", REFERENCE / family / "job.json").train("steps=6")
    run.weights()
    exported = json.loads((run.folder / "export/config.json").read_text())
    original = json.loads((REFERENCE / family / "model/config.json").read_text())
    assert exported["architectures"] == original["architectures"]
