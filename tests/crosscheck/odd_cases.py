"""Trains a model of odd sizes with Lockstep in each precision, and with PyTorch in float64."""

import json

from tests.crosscheck.torch_reference import make_case
from tests.harness import REFERENCE, Run, assert_matches_case

ODD_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 60,
    "intermediate_size": 37,
    "vocab_size": 131,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def check_config(tmp_path, config, length, parallel, micro, **more_keys):
    """Leaves a run for each precision in tmp_path, under that name."""
    job = json.loads((REFERENCE / "odd/job.json").read_text()) | more_keys
    job["data"] |= {"train": str(REFERENCE / "words.txt"), "sequence_length": length}
    job["batch"] = {"global": 2 * parallel.get("data", 1) * micro, "micro": micro}
    job["parallel"] = parallel
    job["optimizer"] |= {"clip_norm": 1.0, "schedule": "cosine", "lr": 0.003, "eps": 1e-3}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "job.json").write_text(json.dumps(job))
    make_case(tmp_path)
    for precision in ("fp32", "fp16", "bf16"):
        run = Run(tmp_path / precision, tmp_path / "job.json").train(f"precision={precision}")
        assert_matches_case(run, tmp_path, precision)
