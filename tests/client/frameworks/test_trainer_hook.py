import math

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

from lockstep.torch.transformers import attach
from tests.client.frameworks.by_trainer import arguments_for, new_trainer, train
from tests.client.frameworks.skip_and_resume import assert_same_weights
from tests.client.frameworks.training import Training
from tests.harness import Run


class Overflow(TrainerCallback):
    def on_step_begin(self, arguments, state, control, model, **_):
        if state.global_step == 1:
            hook = model.model.norm.weight.register_hook(
                lambda grad: hook.remove() or grad * math.inf
            )


def fine_tune(training):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **shape))
    words = Tokenizer(models.WordLevel({str(token): token for token in range(16)}))
    trainer = SFTTrainer(
        model,
        arguments_for(training, SFTConfig, learning_rate=1e-2, lr_scheduler_type="inverse_sqrt"),
        train_dataset=Dataset.from_list([{"input_ids": row["tokens"]} for row in training.rows()]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0"),
    )
    if training.hook is not None:
        attach(trainer, **training.options())
        trainer.add_callback(Overflow())
    trainer.train(training.resume_from and str(training.resume_from))
    return trainer


def test_trl_skips_and_resumes(tmp_path):
    reference = fine_tune(Training(tmp_path, steps=(1, 3, 4)))
    fine_tune(Training(tmp_path, hook={}, save_after=3))
    resumed = fine_tune(Training(tmp_path, hook={}, resume_from=tmp_path / "checkpoint-3"))

    weights = resumed.model.state_dict(), reference.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
    assert resumed.lr_scheduler.last_epoch == 3
    rows = Run(tmp_path / "run").history()
    assert [row["applied"] for row in rows] == [True, False, True, True]
    assert rows[1]["origins"] == [{"rank": 0, "tensor": "model.norm.weight"}]
    logged = [log["loss"] for log in reference.state.log_history[:3]]
    assert [row["loss"] for row in rows if row["applied"]] == pytest.approx(logged, 1e-5)


def test_without_clipping_the_logged_norm_is_still_unscaled(tmp_path):
    reference = train(Training(tmp_path, "fp16", max_norm=0))
    outcome = train(Training(tmp_path, "fp16", max_norm=0, hook={}))
    assert outcome.norms == pytest.approx(reference.norms, 1e-5)
    assert_same_weights(outcome, reference)


def test_gradients_on_several_meshes_are_unscaled_before_they_are_clipped(tmp_path, monkeypatch):
    reference = train(Training(tmp_path, "fp16"))
    monkeypatch.setattr("transformers.trainer.has_mixed_dtensor", lambda gradients: True)
    assert_same_weights(train(Training(tmp_path, "fp16", hook={})), reference)


def test_auto_find_batch_size_leaves_no_trace_of_the_pass_that_ran_out_of_memory(tmp_path):
    def run_out_of_memory(_):
        hook.remove()
        raise RuntimeError("CUDA out of memory.")

    trainer = new_trainer(
        Training(tmp_path), auto_find_batch_size=True, per_device_train_batch_size=2
    )
    trainer.data_collator = lambda rows: torch.utils.data.default_collate(rows[:1])
    attach(trainer, run_dir=tmp_path / "run")
    hook = trainer.model.shift.register_hook(run_out_of_memory)
    trainer.train()
    recorded = [row["loss"] for row in Run(tmp_path / "run").history()]
    assert recorded == pytest.approx(train(Training(tmp_path)).losses, 1e-5)


def test_a_trainer_that_has_lost_the_scaler_does_not_train(tmp_path):
    trainer = new_trainer(Training(tmp_path))
    attach(trainer, run_dir=tmp_path / "run")
    trainer.create_accelerator_and_postprocess()  # Each trial of a search begins with this.
    with pytest.raises(ValueError, match="hyperparameter_search"):
        trainer.train()


def test_clip_norm_is_refused_for_max_grad_norm(tmp_path):
    with pytest.raises(ValueError, match="Set max_grad_norm"):
        attach(new_trainer(Training(tmp_path)), run_dir=tmp_path, clip_norm=1.0)


@pytest.mark.parametrize("optimizer", ["adalomo", "galore_adamw_layerwise"])
def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(tmp_path, optimizer):
    with pytest.raises(ValueError, match=f"optim is {optimizer}"):
        attach(new_trainer(Training(tmp_path), optim=optimizer), run_dir=tmp_path)
