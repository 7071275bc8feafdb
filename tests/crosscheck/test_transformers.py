"""Checks that need PyTorch and transformers: `./dev crosscheck`."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.crosscheck.torch_reference import make_case
from tests.harness import REFERENCE, Run, assert_matches_case, lockstep


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match(tmp_path, seed):
    draw = random.Random(seed)
    tensor, data, micro = draw.choice([1, 2, 3, 5]), draw.choice([1, 2, 3]), draw.choice([1, 3])
    heads, length = tensor * draw.choice([1, 2]), draw.choice([2, 17, 70, 131])
    config = {
        "model_type": "gpt2",
        "n_layer": draw.choice([1, 3]),
        "n_head": heads,
        "n_embd": heads * draw.choice([5, 7, 24, 43]),
        "n_inner": draw.choice([None, 11, 401]),
        "vocab_size": draw.choice([123, 256, 1009]),
        "n_positions": length + draw.choice([0, 3]),
        "tie_word_embeddings": draw.choice([True, False]),
    }
    job = json.loads((REFERENCE / "odd/job.json").read_text())
    job["data"] |= {"train": str(REFERENCE / "words.txt"), "sequence_length": length}
    job["batch"] = {"global": 2 * data * micro, "micro": micro}
    job["parallel"] = {"tensor": tensor, "data": data}
    job["optimizer"] |= {"clip_norm": 1.0, "schedule": "cosine", "lr": 0.003, "eps": 1e-3}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "job.json").write_text(json.dumps(job))
    make_case(tmp_path)
    for precision in ("fp32", "fp16", "bf16"):
        run = Run(tmp_path / precision, tmp_path / "job.json").train(f"precision={precision}")
        assert_matches_case(run, tmp_path, precision)


@pytest.mark.parametrize("name", ["gpt2", "odd"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_an_export_loads_whole(tmp_path, name, dtype):
    run = Run(tmp_path / "run", REFERENCE / name / "job.json").train()
    lockstep("export", run.folder, tmp_path / "out", "--dtype", dtype)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert (
        model.dtype == {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    )
    for key, tensor in run.weights().items():
        assert torch.equal(model.get_parameter(key), torch.from_numpy(tensor).to(model.dtype))
