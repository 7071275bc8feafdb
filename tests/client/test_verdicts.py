"""One verdict for all ranks, and what the record says of it."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel

from lockstep.torch import GradScaler, RunError
from tests.client.ranks import (
    Classifier,
    loss_of,
    model_under,
    outcomes,
    results,
    step_with,
    weights_of,
)
from tests.harness import lockstep


def poison_head(model, value):
    """Makes the next gradient of this rank's head.weight bad, before any reduction."""

    def add_poison(head, _, output):
        handle.remove()
        nothing = 0 * head.weight[0, 0]
        nothing.register_hook(lambda gradient: gradient + value)
        return output + nothing

    handle = getattr(model, "module", model).head.register_forward_hook(add_poison)


@pytest.mark.parametrize("layout", ["ddp", "ddp with a hook", "fsdp"])
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16, torch.float32])
def test_a_bad_value_on_one_rank_skips_all_and_is_traced_to_it(run, layout, precision):
    def rank_main(rank):
        model = model_under(layout.split()[0])
        rules = {"init_scale": 64} if precision == torch.float16 else {"policy": "static"}
        scaler = GradScaler("cpu", **rules, model=model, run_dir=run.folder)
        if "hook" in layout:
            model.register_comm_hook(None, allreduce_hook)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        seen = []
        for step in range(1, 4):
            before = weights_of(model)
            # The bad value is in the first of two passes, and has spread by the second.
            for micro in range(2):
                if (step, micro, rank) == (1, 0, 1):
                    poison_head(model, torch.inf)
                scaler.scale(loss_of(model, step + micro, rank, precision)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seen.append(
                (scaler.decision.applied, scaler.decision.reason, before != weights_of(model))
            )
        return seen

    skip, update = (False, "gradient_overflow", False), (True, None, True)
    assert results(rank_main, 2) == [[skip, update, update]] * 2
    rows = run.history()
    assert rows[0]["origins"] == [{"rank": 1, "tensor": "head.weight"}]
    assert [row["loss_scale"] for row in rows] == (
        [64, 32, 32] if precision == torch.float16 else [1] * 3
    )
    assert "first seen on rank 1 in head.weight" in lockstep("history", run.folder).stdout


def test_a_bad_value_that_only_one_rank_ever_sees_skips_all(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        scaler.scale(loss_of(model, 0, rank)).backward()
        if rank == 1:
            model.module.up.bias.grad[3] = torch.nan
        before = weights_of(model)
        scaler.step(torch.optim.SGD(model.parameters(), 1))
        return weights_of(model) == before

    assert results(rank_main, 2) == [True, True]
    explained = json.loads(lockstep("explain", "1", "--run-dir", run.folder, "--json").stdout)
    assert explained["origins"] == [{"rank": 1, "tensor": "up.bias", "value": "nan"}]


def test_a_bad_pass_that_the_program_drops_skips_nothing(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler.scale(loss_of(model, 0, rank) * torch.inf).backward()
        optimizer.zero_grad()
        step_with(scaler, optimizer, loss_of(model, 1, rank))
        return scaler.decision.applied

    assert results(rank_main, 2) == [True, True]


@pytest.mark.parametrize("clip_norm", [None, 1])
def test_an_inf_that_the_program_clamps_after_unscaling_still_skips(run, clip_norm):
    def rank_main(_):
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight], 1)
        scaler = GradScaler("cpu", clip_norm=clip_norm, run_dir=run.folder)
        scaler.scale(weight.sum() * torch.inf).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(weight, 1)
        scaler.step(optimizer)
        return weight.tolist()

    assert results(rank_main) == [[1] * 4]


@pytest.mark.parametrize("action", ["protect", "watch"])
def test_garbage_batches_are_skipped_with_protect_and_only_marked_with_watch(run, action):
    garbage = [40, 41, 55]

    def rank_main(rank):
        found = []
        for folder, steps in [
            (run.folder, range(1, 61)),
            (run.folder.with_name("clean"), [s for s in range(1, 61) if s not in garbage]),
        ]:
            model = model_under("ddp")
            guard = {"action": action, "window": 32}
            scaler = GradScaler("cpu", model=model, clip_norm=1, guard=guard, run_dir=folder)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
            for step in steps:
                loss = loss_of(model, step, rank, garbage=step in garbage and rank == 1)
                step_with(scaler, optimizer, loss)
            found.append(weights_of(model))
        return found[0] == found[1]

    assert results(rank_main, 2) == [action == "protect"] * 2
    rows = run.history()
    assert [row["step"] for row in rows if row.get("suspicious")] == garbage
    skipped = [row["step"] for row in rows if row.get("reason") == "spike"]
    assert skipped == (garbage if action == "protect" else [])
    assert {row["loss_scale"] for row in rows} == {65536}


def test_a_change_that_lasts_becomes_the_new_level(run):
    def rank_main(_):
        model = Classifier()
        guard = {"action": "protect", "window": 16, "patience": 3}
        scaler = GradScaler("cpu", model=model, guard=guard, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for step in range(1, 31):
            step_with(scaler, optimizer, loss_of(model, step, garbage=step > 20))

    results(rank_main)
    assert [row["step"] for row in run.history() if not row["applied"]] == [21, 22, 23]


def test_the_record_has_the_loss_the_rate_and_the_largest_tensors(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        loss = loss_of(model, 1, rank)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        norms = {name: float(p.grad.norm()) for name, p in model.module.named_parameters()}
        for reports in ([(1.0, 10), (4.0, 30 * rank)], [(torch.nan, rank)], [(torch.nan, 0)]):
            for value, tokens in reports:
                scaler.report(torch.tensor(value), torch.tensor(tokens))
            step_with(scaler, optimizer, loss_of(model, 2, rank))
        return loss.item(), norms

    (first, norms), (second, _) = results(rank_main, 2)
    rows = run.history()
    assert [row["loss"] for row in rows[:2]] == pytest.approx([(first + second) / 2, 140 / 50])
    assert [row.get("reason") for row in rows] == [None, None, "nonfinite_loss", "no_tokens"]
    assert rows[0]["learning_rate"] == 0.125
    explained = json.loads(lockstep("explain", "1", "--run-dir", run.folder, "--json").stdout)
    largest = dict(sorted(norms.items(), key=lambda item: -item[1])[:5])
    assert {one["tensor"]: one["norm"] for one in explained["largest"]} == pytest.approx(largest)


def test_a_parameter_that_no_optimizer_steps_cannot_hold_the_run_up(run):
    def rank_main(_):
        model = Classifier()
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
        with pytest.warns(UserWarning, match="convolution.weight has a gradient, but no optimizer"):
            step_with(scaler, optimizer, loss_of(model, 0) * torch.inf)
        step_with(scaler, optimizer, loss_of(model, 1))
        return scaler.decision.applied

    assert results(rank_main) == [True]


@pytest.mark.parametrize("way", ["a tuple", "gradients"])
def test_a_second_backward_pass_gets_a_second_vote(run, way):
    def rank_main(_):
        model = torch.nn.ParameterList([torch.ones(2), torch.ones(2)])
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        losses = (model[0].sum(), model[1].sum() * torch.inf)
        scaled = scaler.scale(losses if way == "a tuple" else [torch.tensor(1.0)] * 2)
        optimizers = [torch.optim.SGD([weight], 1) for weight in model]
        for optimizer, loss, one in zip(optimizers, losses, scaled, strict=True):
            one.backward() if way == "a tuple" else loss.backward(one)
            scaler.step(optimizer)
        scaler.update()
        return [weight.tolist() for weight in model], scaler.decision.applied

    assert results(rank_main) == [([[0, 0], [1, 1]], False)]


def test_an_optimizer_that_steps_now_and_then_stays_out_of_the_others_norm(run):
    def rank_main(_):
        model = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
        often, seldom = (torch.optim.SGD([weight], 0) for weight in model)
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        with pytest.warns(UserWarning, match="does not share their vote"):  # noqa: PT031
            for step in range(1, 6):
                scaler.scale(3 * model[0] + 4 * model[1]).backward()
                for optimizer in [often, seldom][: 2 - step % 2]:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()

    results(rank_main)
    assert [row["grad_norm"] for row in run.history()] == [5, 3, 3, 3, 3]


def test_without_a_model_the_rank_is_traced_from_the_second_step(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", run_dir=run.folder)
        optimizer = torch.optim.SGD(model.named_parameters(), 0.1)
        step_with(scaler, optimizer, loss_of(model, 0, rank))
        if rank == 1:
            poison_head(model, torch.nan)
        step_with(scaler, optimizer, loss_of(model, 1, rank))

    results(rank_main, 2)
    assert run.history()[1]["origins"] == [{"rank": 1, "tensor": "head.weight"}]


def test_a_run_that_only_overflows_halts_on_every_rank(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", policy="static", model=model, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):
            step_with(scaler, optimizer, loss_of(model, step, rank) * torch.nan)

    for error in outcomes(rank_main, 2):
        assert isinstance(error, RunError)
        assert "diverged at step 10" in str(error)
    assert (
        json.loads(lockstep("status", "--run-dir", run.folder, "--json").stdout)["state"]
        == "diverged"
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("argument", "have different arguments"),
        ("state", "Load the same state on every rank"),
        ("model", "differ in the names or shapes of their parameters"),
        ("policy", "the scaler's setting loss_scale.policy=fast: loss_scale.policy is"),
        ("key", "optimizer.lr does not apply to workload: external"),
        ("fsdp1", "Use fully_shard"),
    ],
)
def test_what_would_go_wrong_silently_is_refused_on_every_rank(run, fault, message):
    def rank_main(rank):
        model = torch.nn.Linear(2, 2 + (rank if fault == "model" else 0))
        if fault == "fsdp1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        options = {
            "argument": {"clip_norm": 1 + rank},
            "policy": {"policy": "fast"},
            "key": {"settings": {"optimizer.lr": 1}},
        }
        scaler = GradScaler("cpu", model=model, run_dir=run.folder, **options.get(fault, {}))
        if fault == "state" and rank == 0:
            scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
        try:
            step_with(scaler, torch.optim.SGD(model.parameters(), 1), model(torch.ones(2)).sum())
        finally:
            dist.barrier()

    for error in outcomes(rank_main, 2):
        assert message in str(error)


def test_a_disabled_scaler_needs_no_coordinator_and_still_clips():
    def rank_main(_):
        weight = torch.nn.Parameter(torch.zeros(4))
        scaler = GradScaler("cpu", enabled=False, clip_norm=1)
        step_with(scaler, torch.optim.SGD([weight], 1), 100 * weight.sum())
        return scaler.state_dict(), weight.tolist()

    assert results(rank_main) == [({}, pytest.approx([-0.5] * 4))]
