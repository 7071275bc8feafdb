"""A chat fine-tune of a published model, beside TRL's SFTTrainer. It downloads the model."""

import json
import shutil
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.crosscheck.chat_model import (
    CHATS,
    TEMPLATE_TO_END_TOKEN,
    TRL_TEMPLATE,
    download_chat_model,
    read_rows,
)
from tests.harness import Run, lockstep

LENGTH, BATCH, STEPS = 192, 2, 10
FULL_RATE, LORA_RATE = 1e-4, 1e-3
RANK, ALPHA = 8, 16
NEW_CHAT = [
    {"role": "user", "content": "What is the capital of Italy?"},
    {"role": "assistant", "content": "Aye, captain! The capital of Italy is Rome. Over and out."},
    {"role": "user", "content": "Which continent is that in?"},
]


class TrainerOnGivenBatches(SFTTrainer):
    """Only the choice of each step's rows is replaced. TRL renders, masks and pads them."""

    def __init__(self, *arguments, batches, **options):
        super().__init__(*arguments, **options)
        self.batches = batches

    def get_train_dataloader(self):
        return DataLoader(
            self.train_dataset, batch_sampler=self.batches, collate_fn=self.data_collator
        )


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.fixture
def folder(tmp_path):
    """The model's folder, to which a test may add files. The test's gigabytes go afterwards."""
    (tmp_path / "model").mkdir()
    for file in download_chat_model().iterdir():
        (tmp_path / "model" / file.name).symlink_to(file)
    yield tmp_path / "model"
    shutil.rmtree(tmp_path)


def train_in_lockstep(folder, rate, **keys):
    job = {
        "model": {"from": str(folder)},
        "data": {"train": str(CHATS), "sequence_length": LENGTH},
        "batch": {"global": BATCH, "micro": 1},
        "steps": STEPS,
        "precision": "fp32",
        # The betas and the decay are TRL's defaults.
        "optimizer": {"lr": rate, "schedule": "constant", "betas": [0.9, 0.999], "weight_decay": 0},
    }
    (folder.parent / "job.json").write_text(json.dumps(job | keys))
    return Run(folder.parent / "run", folder.parent / "job.json").train()


def number_of(row):
    """Finds a row that `explain` names among the documents of Megatron's index."""
    index = Path(row.get("dataset", row["file"])).with_suffix(".idx").read_bytes()
    lengths = np.frombuffer(index, np.int32, int.from_bytes(index[18:26], "little"), offset=34)
    return list(accumulate(lengths.tolist(), initial=0)).index(row["first_token"])


def batches_of(run):
    """The rows of each step, by their numbers in the file of chats."""
    batches = []
    for step in range(1, STEPS + 1):
        explained = lockstep("explain", str(step), "--run-dir", run.folder, "--json").stdout
        rows = [row for sample in json.loads(explained)["samples"] for row in sample["rows"]]
        batches.append([number_of(row) for row in rows])
    assert sum(map(len, batches)) > STEPS * BATCH, "no sample held several rows"
    return batches


def train_in_trl(model, folder, rate, batches, template=None):
    """Returns the log of each step."""
    tokenizer = AutoTokenizer.from_pretrained(download_chat_model())
    tokenizer.chat_template = template or tokenizer.chat_template
    config = SFTConfig(
        output_dir=str(folder.parent / "trl"),
        assistant_only_loss=True,
        max_length=LENGTH + 1,
        max_steps=STEPS,
        learning_rate=rate,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    chats = Dataset.from_list(read_rows(CHATS))
    trainer = TrainerOnGivenBatches(
        model, config, train_dataset=chats, processing_class=tokenizer, batches=batches
    )
    assert len(trainer.train_dataset) == len(chats), "TRL dropped rows, so their numbers moved"
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def assert_tracks(run, log):
    steps = list(zip(run.history(), log, strict=True))
    errors = [abs(ours["loss"] - theirs["loss"]) for ours, theirs in steps]
    print(f"\nfrom {log[0]['loss']:.4f} to {log[-1]['loss']:.4f}, off by {max(errors):.1e} at most")
    assert max(errors) < 1e-3, errors
    for ours, theirs in steps:
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-2)


def answer(model, tokenizer_folder):
    """The model must end its turn by itself, by the generation config that it was loaded with."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    prompt = tokenizer.apply_chat_template(
        NEW_CHAT, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.eval().generate(**prompt, max_new_tokens=40, do_sample=False)
    text = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])
    assert text.endswith("<|im_end|>"), text
    assert text.count("<|im_end|>") == 1, text
    return text


def assert_has_learned(text):
    assert text.startswith("Aye, captain!"), text
    assert text.endswith("Over and out.<|im_end|>"), text


def test_a_full_fine_tune_tracks_trl_and_its_export_chats(folder):
    run = train_in_lockstep(folder, FULL_RATE)
    peer = load(folder)
    assert_tracks(
        run, train_in_trl(peer, folder, FULL_RATE, batches_of(run), TEMPLATE_TO_END_TOKEN)
    )
    export = run.export()
    text = answer(load(export), export)
    assert_has_learned(text)
    assert text == answer(peer, folder)


def test_with_trls_template_in_the_folder_it_tracks_trl_as_it_comes(folder):
    (folder / "chat_template.jinja").write_text(TRL_TEMPLATE)
    run = train_in_lockstep(folder, FULL_RATE)
    assert_tracks(run, train_in_trl(load(folder), folder, FULL_RATE, batches_of(run)))


def test_lora_tracks_trl_and_both_its_exports_chat(folder, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(
        r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    peer = get_peft_model(load(folder), config)
    peer.save_pretrained(tmp_path / "initial")
    run = train_in_lockstep(folder, LORA_RATE, lora={"from": str(tmp_path / "initial")})
    assert_tracks(
        run, train_in_trl(peer, folder, LORA_RATE, batches_of(run), TEMPLATE_TO_END_TOKEN)
    )

    merged = run.export()
    lockstep("export", run.folder, tmp_path / "adapter", "--adapter")
    text = answer(load(merged), merged)
    assert_has_learned(text)
    assert text == answer(PeftModel.from_pretrained(load(folder), tmp_path / "adapter"), folder)
    assert text == answer(peer, folder)
