"""The optimizers in a training loop: what surrounds a step, checkpoints, and errors."""

import copy
import io
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import fenced
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import halfcat as hc

F16 = torch.float16
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
#: Each with a dtype whose kernel the other tests compile too.
OPTIMIZERS = {
    "SGD": ({"lr": 0.01, "momentum": 0.9}, torch.bfloat16),
    "Adagrad": ({"lr": 0.1}, F16),
    "SparseAdam": ({"lr": 0.01}, torch.float32),
}


def new_table(dtype=F16, rows=30, kind=nn.Embedding, **options):
    weight = torch.randn(rows, 20, generator=torch.Generator().manual_seed(0)).bfloat16()
    return kind.from_pretrained(weight.to(dtype), freeze=False, sparse=True, **options)


def loss_of(table, step):
    ids = torch.randint(30, (4, 3), generator=torch.Generator().manual_seed(step))
    return table(ids.to(table.weight.device)).float().square().sum()


def train(table, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(table, step).backward()
        optimizer.step()


def snapshot(optimizer):
    weights = [param.detach() for group in optimizer.param_groups for param in group["params"]]
    seeds = [group["seed"] for group in optimizer.param_groups]
    return copy.deepcopy([weights, optimizer.state_dict()["state"], seeds])


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_whole_loop_tracks_float32(kind, set_to_none, steps_on_kernels):
    """Groups, a scheduler, a closure, accumulated gradients, a padding row and dense parameters."""

    def run(module, dtype):
        torch.manual_seed(0)
        table, head = new_table(dtype, kind=kind, padding_idx=3), nn.Linear(20, 1)
        groups = [{"params": table.parameters()}, {"params": head.parameters(), "lr": 0.01}]
        first = groups[:1] if module is hc.optim else groups
        optimizer = module.Adagrad(first, 0.1, initial_accumulator_value=0.1)
        if module is hc.optim:  # torch 2.10's own makes no state for a group that is added
            optimizer.add_param_group(groups[1])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def closure():
            optimizer.zero_grad(set_to_none)
            for ids in (torch.arange(12).view(4, 3), torch.arange(6, 18).view(4, 3)):
                loss = head(table(ids).float()).square().sum()
                loss.backward()
            return loss.item()

        losses = [(optimizer.step(closure), scheduler.step())[0] for _ in range(6)]
        assert torch.equal(table.weight[3].float(), new_table().weight[3].float())
        return losses, table.weight.float(), head.weight

    torch.testing.assert_close(run(hc.optim, F16), run(torch.optim, torch.float32), rtol=0.01, atol=0.003)


def test_asking_for_a_gradient_leaves_the_accumulated_one():
    table = new_table()
    optimizer = hc.optim.Adagrad(table.parameters())
    loss_of(table, 0).backward()
    before = table.weight.grad
    torch.autograd.grad(loss_of(table, 1), table.weight)
    assert table.weight.grad is before and optimizer


def test_a_table_may_be_cast_unfrozen_and_grown_after_the_optimizer_is_made():
    table = new_table(torch.float32).requires_grad_(False)
    optimizer = hc.optim.SGD(table.parameters())
    table.half().requires_grad_()
    for rows in (30, 60):
        optimizer.zero_grad()
        table.weight.data = new_table(rows=rows).weight.data
        for _ in range(3):
            table(torch.tensor([rows - 1])).sum().backward()
        assert hc.sparse.to_dense(table.weight.grad)[-1, 0] == 3


def test_a_table_is_freed_with_its_optimizer():
    table = new_table()
    optimizer, weight = hc.optim.Adagrad(table.parameters()), weakref.ref(table.weight)
    for step in range(2):
        loss_of(table, step).backward()
    del table, optimizer
    assert weight() is None


def test_a_lazy_module_may_be_initialized_later():
    layer = nn.LazyLinear(1, dtype=F16)
    optimizer = hc.optim.SGD(layer.parameters(), lr=1)
    layer(torch.ones(2, dtype=F16)).backward()
    optimizer.step()
    assert (layer.weight < 0).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_may_be_taken_in_inference_mode(name, device):
    options, dtype = OPTIMIZERS[name]

    def run(inference):
        torch.manual_seed(0)
        table = new_table(dtype).to(device)
        optimizer = getattr(hc.optim, name)(table.parameters(), **options)
        loss_of(table, 0).backward()
        with torch.inference_mode(inference):
            optimizer.step()
        train(table, optimizer, range(1, 3))
        return snapshot(optimizer)[:2]

    assert_equal(run(True), run(False))


@pytest.mark.parametrize("dtype", [F16, torch.float32])
def test_loss_scaling_skips_the_steps_that_overflow(dtype, steps_on_kernels):
    table, scaler = new_table(dtype), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = hc.optim.Adagrad(table.parameters())
    before = snapshot(optimizer)
    for factor in (float("inf"), 1):
        assert_equal(snapshot(optimizer)[:2], before[:2])
        optimizer.zero_grad()
        scaler.scale(table(torch.full((4096,), 7)).float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    state = optimizer.state[table.weight]
    assert (scaler.get_scale(), state["step"].item(), state["sum"][7, 0].item()) == (4, 1, 4096**2)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("way", ["state_dict", "deepcopy"])
def test_a_run_resumes_exactly(name, way, device):
    options, dtype = OPTIMIZERS[name]
    table = new_table(dtype).to(device)
    optimizer = getattr(hc.optim, name)(table.parameters(), **options)
    train(table, optimizer, range(3))
    optimizer.zero_grad()
    twin, resumed = copy.deepcopy((table, optimizer))
    if way == "state_dict":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed = getattr(hc.optim, name)(twin.parameters())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(table, optimizer, range(3, 6))
    train(twin, resumed, range(3, 6))
    assert_equal([twin.weight, resumed.state[twin.weight]], [table.weight, optimizer.state[table.weight]])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_of_torch_loads_and_ours_loads_there(name):
    (options, dtype), single = OPTIMIZERS[name], new_table(torch.float32)
    theirs = getattr(torch.optim, name)(single.parameters(), **options)
    train(single, theirs, range(3))
    table = copy.deepcopy(single).to(dtype)
    ours = getattr(hc.optim, name)(table.parameters())
    ours.load_state_dict(theirs.state_dict())
    expected = {k: v.to_dense() if torch.is_tensor(v) else v for k, v in theirs.state[single.weight].items()}
    assert_equal(ours.state[table.weight], expected)
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    train(single, theirs, range(3, 6))
    train(table, ours, range(3, 6))
    torch.testing.assert_close(table.weight.float(), single.weight, rtol=0.03, atol=0.01)


def test_full_sums_load_as_rowwise_ones_and_a_wrong_shape_is_refused():
    single, table = new_table(torch.float32), new_table()
    theirs, ours = (
        torch.optim.Adagrad(single.parameters()),
        hc.optim.Adagrad(table.parameters(), rowwise=True),
    )
    train(single, theirs, range(2))
    ours.load_state_dict(theirs.state_dict())
    assert_equal(ours.state[table.weight]["sum"], theirs.state[single.weight]["sum"].mean(1))
    before = snapshot(ours)
    with pytest.raises(hc.ShapeError, match=r"sum has shape \(31, 20\)"):
        ours.load_state_dict(torch.optim.Adagrad(new_table(rows=31).parameters()).state_dict())
    assert_equal(snapshot(ours), before)


def test_momentum_that_the_program_writes_is_followed():
    table = new_table(torch.float32, rows=40)
    optimizer = hc.optim.SGD(table.parameters(), lr=1, momentum=0.5)
    train(table, optimizer, range(1))
    optimizer.state[table.weight]["momentum_buffer"][35] = 4
    train(table, optimizer, range(1))
    assert_equal(table.weight[35], new_table(torch.float32, rows=40).weight[35] - 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("row", [30, -1, 2**62])
def test_a_row_out_of_range_changes_nothing(name, row, device):
    options, dtype = OPTIMIZERS[name]
    good, bad = new_table(dtype).to(device), new_table(dtype).to(device)
    optimizer = getattr(hc.optim, name)([{"params": [good.weight]}, {"params": [bad.weight]}], **options)
    train(good, optimizer, range(1))
    values = bad.weight.new_ones(2, 20)
    bad.weight.grad = torch.sparse_coo_tensor(
        [[0, row]], values, (30, 20), device=device, check_invariants=False
    )
    before = snapshot(optimizer)
    with pytest.raises(IndexError, match=f"index {row} is out of range"):
        optimizer.step()
    assert snapshot(optimizer)[2] == before[2]
    assert_equal(snapshot(optimizer)[:2], before[:2])


def test_bad_arguments_are_named():
    table = new_table()
    with pytest.raises(ValueError, match="learning rate"):
        hc.optim.SparseAdam(table.parameters(), lr=-1)
    with pytest.raises(ValueError, match="differentiable"):
        hc.optim.SGD(table.parameters(), differentiable=True)
    with pytest.raises(ValueError, match="complex64"):
        hc.optim.SGD([torch.zeros(2, dtype=torch.complex64, requires_grad=True)])
    with pytest.raises(RuntimeError, match="weight_decay"):
        train(table, hc.optim.Adagrad(table.parameters(), weight_decay=0.1), range(1))


@pytest.mark.parametrize(
    "odd", [torch.ones(2, dtype=torch.int8), torch.ones(2) * 1j, TwoTensor(torch.ones(2), torch.ones(2))]
)
def test_a_parameter_that_cannot_be_updated_is_refused_only_once_it_has_a_gradient(odd):
    table = new_table()
    optimizer = hc.optim.Adagrad([table.weight, odd])
    train(table, optimizer, range(1))
    before, odd.grad = table.weight.clone(), odd.clone()
    with pytest.raises(ValueError, match=f"is a {type(odd).__name__} of dtype {odd.dtype}"):
        optimizer.step()
    assert_equal(table.weight, before)


def test_state_that_no_longer_fits_its_table_changes_nothing():
    first, grown = new_table(), new_table()
    optimizer = hc.optim.Adagrad([first.weight, grown.weight])
    grown.weight.data = new_table(rows=40).weight.data
    (first(torch.tensor(0)) + grown(torch.tensor(39))).sum().backward()
    with pytest.raises(hc.ShapeError, match=r"sum has shape \(30, 20\), but .* needs \(40, 20\)"):
        optimizer.step()
    assert_equal(first.weight, new_table().weight)


def test_autograd_sees_that_the_weight_was_written(steps_on_kernels):
    table = new_table()
    stale = table.weight.square().sum()
    train(table, hc.optim.Adagrad(table.parameters()), range(1))
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_a_default_device_and_autocast_leave_the_step_on_the_kernels(steps_on_kernels):
    def run(mode):
        torch.manual_seed(0)
        with mode:
            train(table := new_table(), hc.optim.Adagrad(table.parameters()), range(2))
        return table.weight

    for mode in (torch.device("cpu"), torch.autocast("cpu")):
        assert_equal(run(mode), run(nullcontext()))


@pytest.mark.parametrize("rowwise", [False, True])
def test_no_byte_outside_a_tensor_is_touched(rowwise, steps_on_kernels):
    rng = np.random.default_rng(0)
    for cols in (1, 15, 17, 70) * 4:
        param = nn.Parameter(fenced(rng, torch.ones(9, cols, dtype=F16)))
        optimizer = hc.optim.Adagrad([param], rowwise=rowwise)
        optimizer.state[param]["sum"] = fenced(rng, optimizer.state[param]["sum"])
        rows, values = fenced(rng, torch.tensor([[8, 0, 8]])), fenced(rng, torch.ones(3, cols, dtype=F16))
        for grad in (
            torch.sparse_coo_tensor(rows, values, param.shape),
            fenced(rng, param.detach() * 1),
        ):
            param.grad = grad
            optimizer.step()
        assert (param < 1).all()
