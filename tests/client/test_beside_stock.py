"""With no spike, the scaler does what torch.amp.GradScaler does with clip_grad_norm_."""

import contextlib
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lockstep.torch import GradScaler
from tests.client.ranks import Classifier, loss_of, model_under, results, step_with, weights_of

RULES = {"init_scale": 2.0**19, "growth_interval": 3}
CLIP = 0.5


def train(scaler, model, optimizers, rank, precision, *, stock, passes=1, steps=range(24)):
    """Returns each step's scale, whether it changed the weights, and the final weights."""
    scales, applied = [], []
    for step in steps:
        before = weights_of(model)
        for micro in range(passes):
            early = micro < passes - 1 and hasattr(model, "no_sync")
            with model.no_sync() if early else contextlib.nullcontext():
                loss = loss_of(model, passes * step + micro, rank, precision)
                scaler.scale(loss / passes).backward()
        if stock:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
        applied.append(weights_of(model) != before)
    return scales, applied, weights_of(model)


def both(run, layout, precision, optimizers_of, rules=RULES, **options):
    def rank_main(rank):
        theirs, ours = model_under(layout), model_under(layout)
        stock = torch.amp.GradScaler("cpu", **rules)
        scaler = GradScaler("cpu", **rules, model=ours, clip_norm=CLIP, run_dir=run.folder)
        return (
            train(stock, theirs, optimizers_of(theirs), rank, precision, stock=True, **options),
            train(scaler, ours, optimizers_of(ours), rank, precision, stock=False, **options),
        )

    for theirs, ours in results(rank_main, 1 if layout == "alone" else 2):
        assert ours[:2] == theirs[:2]
        assert ours[2] == pytest.approx(theirs[2], rel=0, abs=1e-6)
    rows = run.history()
    assert [row["applied"] for row in rows] == theirs[1]
    assert [row["loss_scale"] for row in rows[1:]] == theirs[0][:-1]
    assert any(row["applied"] and row["clip_coefficient"] < 1 for row in rows)
    return rows


def adam(model, **options):
    return [torch.optim.AdamW(model.parameters(), lr=0.02, **options)]


@pytest.mark.parametrize("layout", ["alone", "ddp", "fsdp"])
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16, torch.float32])
def test_scales_skips_and_weights_are_the_stock_scalers(run, layout, precision):
    rows = both(run, layout, precision, adam)
    assert any(not row["applied"] for row in rows[4:]) == (precision == torch.float16)


@pytest.mark.parametrize("layout", ["alone", "ddp", "fsdp"])
def test_with_a_fused_optimizer_and_accumulation(run, layout):
    both(run, layout, torch.float16, lambda model: adam(model, fused=True), passes=3)


def test_with_factors_that_are_no_powers_of_two(run):
    rules = {"init_scale": 3e5, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 2}
    both(run, "alone", torch.float16, adam, rules)


@pytest.mark.parametrize("scale", [2.0**70, 2.0**-80])
def test_at_a_scale_whose_squares_are_beyond_fp32(run, scale):
    rows = both(run, "alone", torch.float32, adam, {"init_scale": scale, "growth_interval": 3})
    assert all(row["applied"] for row in rows)


@pytest.mark.parametrize("layout", ["alone", "ddp"])
def test_several_optimizers_are_clipped_by_the_models_one_norm(run, layout):
    def optimizers_of(model):
        matrices = [p for p in model.parameters() if p.dim() > 1]
        vectors = [p for p in model.parameters() if p.dim() == 1]
        return [torch.optim.SGD(matrices, lr=0.1), torch.optim.AdamW(vectors, lr=0.02)]

    both(run, layout, torch.float32, optimizers_of)


def test_optimizers_that_step_in_turn_skip_apart_and_share_one_scale(run):
    """As in a GAN, each has a backward pass of its own. The second overflows in step 3."""

    def rank_main(_):
        found = []
        for scaler in (
            torch.amp.GradScaler("cpu", growth_interval=2),
            GradScaler("cpu", growth_interval=2, run_dir=run.folder),
        ):
            models = [Classifier(), Classifier()]
            optimizers = [adam(model)[0] for model in models]
            scales = []
            for step in range(1, 9):
                for turn, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
                    factor = torch.inf if (step, turn) in [(3, 1), (6, 0)] else 1
                    optimizer.zero_grad()
                    scaler.scale(loss_of(model, step) * factor).backward()
                    scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
            found.append((scales, [weights_of(model) for model in models]))
        return found

    ((theirs, ours),) = results(rank_main)
    assert ours == theirs
    assert [row["step"] for row in run.history() if not row["applied"]] == [3, 6]


@pytest.mark.parametrize("clips_all", [False, True])
def test_optimizers_that_take_turns_and_share_a_parameter(run, clips_all):
    def rank_main(_):
        found = []
        ours = GradScaler("cpu", run_dir=run.folder)
        for scaler in (torch.amp.GradScaler("cpu"), ours):
            shared, *own = weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
            optimizers = [torch.optim.SGD([shared, weight], 0.125) for weight in own]
            for _step in range(3):
                for weight, optimizer in zip(own, optimizers, strict=True):
                    scaler.scale((shared * weight).sum()).backward()
                    if clips_all and scaler is ours and weight is own[0]:
                        ours.clip_grad_norm_(weights, 100)
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()
            found.append([weight.tolist() for weight in weights])
        return found

    ((theirs, ours),) = results(rank_main)
    assert ours == theirs


@pytest.mark.parametrize("way", ["PyTorch's", "the scaler's"])
def test_a_program_that_clips_by_itself(run, way):
    def rank_main(_):
        found = []
        ours = GradScaler("cpu", **RULES, run_dir=run.folder)
        for scaler in (torch.amp.GradScaler("cpu", **RULES), ours):
            model, norms = Classifier(), []
            (optimizer,) = adam(model)
            for step in range(12):
                scaler.scale(loss_of(model, step, precision=torch.float16)).backward()
                if scaler is ours and way == "the scaler's":
                    norms.append(float(ours.clip_grad_norm_(model.parameters(), CLIP)))
                else:
                    scaler.unscale_(optimizer)
                    norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            found.append(
                ([norm if norm < torch.inf else None for norm in norms], weights_of(model))
            )
        return found

    ((theirs, ours),) = results(rank_main)
    assert ours == theirs
    assert [row["grad_norm"] for row in run.history()] == theirs[0]
    assert None in theirs[0]


def test_the_stock_state_dict_loads_and_ours_loads_into_the_stock_scaler(run):
    def rank_main(_):
        stock = torch.amp.GradScaler("cpu", 2.0**19, 4.0, 0.25, 5)
        model = Classifier()
        train(stock, model, adam(model), 0, torch.float16, stock=True, steps=range(8))
        saved = stock.state_dict()
        theirs, ours = Classifier(), Classifier()
        scaler = GradScaler("cpu", model=ours, clip_norm=CLIP, run_dir=run.folder)
        scaler.load_state_dict(saved)
        assert saved["_growth_tracker"] > 0
        assert saved.items() <= scaler.state_dict().items()
        assert train(stock, theirs, adam(theirs), 0, torch.float16, stock=True) == train(
            scaler, ours, adam(ours), 0, torch.float16, stock=False
        )
        back = torch.amp.GradScaler("cpu")
        back.load_state_dict(scaler.state_dict())
        assert back.state_dict() == stock.state_dict()
        assert pickle.loads(pickle.dumps(scaler)).state_dict() == scaler.state_dict()

    results(rank_main)


def test_the_setters_a_scale_that_the_program_chooses_and_an_edited_state(run):
    def rank_main(_):
        found = []
        for scaler in (torch.amp.GradScaler("cpu"), GradScaler("cpu", run_dir=run.folder)):
            model, states = Classifier(), []
            (optimizer,) = adam(model)
            for step in range(12):
                if step == 1:
                    scaler.set_growth_interval(4)
                    scaler.set_growth_factor(8.0)
                if step == 8:
                    scaler._scale.fill_(128)
                if step == 10:
                    scaler.load_state_dict(scaler.state_dict() | {"growth_factor": 4.0})
                scaler.scale(loss_of(model, step)).backward()
                scaler.step(optimizer)
                scaler.update(1000.0 if step == 5 else None)
                optimizer.zero_grad()
                state = scaler.state_dict()
                states.append([state[key] for key in ("scale", "_growth_tracker", "growth_factor")])
            found.append((states, weights_of(model)))
        return found

    ((theirs, ours),) = results(rank_main)
    assert ours == theirs


def test_sparse_gradients_count_in_the_norm(run):
    def rank_main(_):
        table = torch.nn.Embedding(10, 4, sparse=True)
        scaler = GradScaler("cpu", model=table, run_dir=run.folder)
        before = table.weight.detach().clone()
        step_with(
            scaler, torch.optim.SGD(table.parameters(), 1), table(torch.tensor([1, 1, 7])).sum()
        )
        return scaler.decision.grad_norm, (before - table.weight)[:, 0].round().tolist()

    ((norm, moved),) = results(rank_main)
    assert norm == pytest.approx((4 * 2**2 + 4) ** 0.5)
    assert moved == [0, 2, 0, 0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("layout", ["tensor", "tensor and fsdp", "hybrid fsdp"])
def test_under_mixed_meshes_the_norm_is_the_unsharded_models(run, layout):
    def rank_main(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        whole, model = Classifier(), Classifier()
        if layout == "hybrid fsdp":
            fully_shard(model, mesh=mesh)
        else:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(model, mesh["inner"], plan)
        if layout == "tensor and fsdp":
            fully_shard(model, mesh=mesh["outer"])
        scaler = GradScaler("cpu", model=model, run_dir=run.folder)
        step_with(
            scaler, torch.optim.SGD(model.parameters(), 0.1, foreach=False), loss_of(model, 0)
        )
        loss_of(whole, 0).backward()
        expected = torch.cat([p.grad.flatten() for p in whole.parameters()]).double().norm()
        return scaler.decision.grad_norm, float(expected)

    for norm, expected in results(rank_main, 4):
        assert norm == pytest.approx(expected, rel=1e-6)


def test_a_gradient_that_is_a_partial_sum_is_reduced_first(run):
    def rank_main(rank):
        mesh = init_device_mesh("cpu", (2,))
        weight = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate()]))
        scaler = GradScaler("cpu", run_dir=run.folder)
        loss = weight.to_local(grad_placements=[Partial()]).sum() * (rank + 1)
        step_with(scaler, torch.optim.SGD([weight], 1), loss)
        return scaler.decision.grad_norm, weight.full_tensor().tolist()

    assert results(rank_main, 2) == [(6, [-3] * 4)] * 2


def test_a_step_reads_from_the_device_once(run):
    """Only what derives from the loss and the gradients is on the device."""

    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            flat = torch.utils._pytree.tree_leaves(arguments)
            if any(getattr(one, "on_device", False) for one in flat):
                name = getattr(function, "__name__", "")
                self.count += name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__")
                for one in torch.utils._pytree.tree_leaves(result):
                    if isinstance(one, torch.Tensor):
                        one.on_device = True
            return result

    def rank_main(rank):
        model = model_under("ddp")
        optimizers = [torch.optim.SGD([weight], 0.1) for weight in model.parameters()]
        scaler = GradScaler("cpu", model=model, clip_norm=CLIP, run_dir=run.folder)
        loss = loss_of(model, 0, rank)
        loss.on_device = True
        scaler.report(loss, 32)
        scaler.scale(loss).backward()
        for weight in model.parameters():
            weight.grad.on_device = True
        with Reads() as reads:
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            scaler.get_scale()
            scaler.state_dict()
        return reads.count

    assert results(rank_main, 2) == [1, 1]
