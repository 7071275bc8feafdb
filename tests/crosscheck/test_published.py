"""Published models and Megatron's own dataset code. It downloads the two models."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness import REFERENCE, Run, assert_matches_case, lockstep

MANUAL = Path(__file__).parents[2] / "docs"
MODELS = {
    "openai-community/gpt2": {"tensor": 2},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"pipeline": 2},
}
LENGTH, BATCH, STEPS, RATE = 64, 2, 10, 3e-5


@pytest.fixture(scope="module")
def megatron():
    """Its dataset module. The package's __init__ needs an older PyTorch, and is passed over."""
    for name in ("megatron.core", "megatron.core.datasets"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    importlib.import_module("megatron.core.parallel_state")  # First, for a cycle of imports.
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )


def torch_losses(folder, tokens):
    assert len(tokens) > STEPS * BATCH * LENGTH
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    groups = [
        {"params": [one], "weight_decay": 0.1 * (one.dim() > 1)} for one in model.parameters()
    ]
    adamw = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), fused=True)
    for batch in torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH).split(BATCH)[:STEPS]:
        loss = torch.nn.functional.cross_entropy(
            model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
        )
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        yield loss.item()


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuning_tracks_pytorch_and_the_export_generates(tmp_path, name):
    folder, text = download(name), tmp_path / "rows.jsonl"
    rows = [
        row for page in sorted(MANUAL.glob("*.md")) for row in page.read_text().split("\n\n") if row
    ]
    text.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    job = {
        "model": {"from": folder},
        "data": {"train": str(text), "sequence_length": LENGTH, "shuffle": False},
        "batch": {"global": BATCH},
        "steps": STEPS,
        "precision": "fp32",
        "optimizer": {"lr": RATE, "schedule": "constant"},
        "parallel": MODELS[name],
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    run = Run(tmp_path / "run", tmp_path / "job.json").train()
    theirs = AutoTokenizer.from_pretrained(folder)
    tokens = [token for ids in theirs(rows).input_ids for token in (*ids, theirs.eos_token_id)]
    errors = [
        abs(row["loss"] - loss)
        for row, loss in zip(run.history(), torch_losses(folder, tokens), strict=True)
    ]
    print(f"\n{name}: the first loss is off by {errors[0]:.1e}, and the worst by {max(errors):.1e}")
    assert errors[0] < 1e-4
    assert max(errors) < 1e-3

    model, report = AutoModelForCausalLM.from_pretrained(run.export(), output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "export")
    output = model.generate(
        **tokenizer("One, two, three, four,", return_tensors="pt"),
        max_new_tokens=4,
        do_sample=False,
    )
    assert "five" in tokenizer.decode(output[0])
    shutil.rmtree(run.folder)


@pytest.mark.parametrize("name", MODELS)
def test_megatron_reads_what_prepare_wrote_and_it_is_what_transformers_gives(
    megatron, tmp_path, name
):
    pages = [page.read_text() for page in sorted(MANUAL.glob("*.md"))]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": page}) + "\n" for page in pages)
    )
    (tmp_path / "long.txt").write_text("".join(pages) * 12)
    lockstep(
        "prepare",
        tmp_path / "rows.jsonl",
        tmp_path / "long.txt",
        "--model",
        download(name),
        "--out",
        tmp_path / "d",
    )
    tokenizer = AutoTokenizer.from_pretrained(download(name))
    dataset = megatron.IndexedDataset(str(tmp_path / "d"))
    assert list(dataset.document_indices) == list(range(len(pages) + 2))
    for index, text in enumerate([*pages, "".join(pages) * 12]):
        assert np.array_equal(dataset[index], [*tokenizer(text).input_ids, tokenizer.eos_token_id])


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_a_dataset_from_megatrons_builder_trains(megatron, run, tmp_path, dtype):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "d.bin"), dtype=dtype)
    for line in (REFERENCE / "words.txt").read_bytes().splitlines(keepends=True):
        builder.add_document(torch.tensor(list(line)), [1, len(line) - 1])
    builder.finalize(str(tmp_path / "d.idx"))
    assert_matches_case(run.train(f"data.train={tmp_path}/d"), REFERENCE / "gpt2", "fp32")
