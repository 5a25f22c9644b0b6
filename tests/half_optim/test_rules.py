"""The arithmetic of a step: torch's rules, the same bits on every path, and unbiased rounding."""

import pytest
import torch
from torch import nn

import halfcat as hc

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def gradient(shape, dtype, count, seed, device="cpu"):
    """Skewed rows with duplicates. Without a count it is dense."""
    generator = torch.Generator().manual_seed(seed)
    if count is None:
        return torch.randn(shape, generator=generator).to(device, dtype)
    rows = (torch.rand(1, count, generator=generator) ** 3 * shape[0]).long()
    values = torch.randn(count, *shape[1:], generator=generator).to(dtype)
    return torch.sparse_coo_tensor(rows, values, shape, check_invariants=True).to(device)


def train(make, dtype, tables, *, steps=4, device="cpu"):
    """The weights and state after some steps, for (shape, entries) pairs."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape, _ in tables]
    optimizer = make(params)
    for step in range(steps):
        for i, (param, (shape, count)) in enumerate(zip(params, tables, strict=True)):
            param.grad = gradient(shape, dtype, count, 100 * step + i, device)
        optimizer.step()
    return [{"weight": param.detach(), **optimizer.state[param]} for param in params]


def densified(results):
    return [{k: v.to_dense() if torch.is_tensor(v) else v for k, v in result.items()} for result in results]


SPARSE = [((50, 37), 60), ((9, 64), 200), ((40, 1), 30), ((40,), 30), ((20, 3, 6), 9), ((5, 8), 0)]
DENSE = [((33, 70), None), ((5,), None), ((), None)]


@pytest.mark.parametrize(
    ("name", "options", "tables"),
    [
        ("SGD", {"lr": torch.tensor(0.1)}, SPARSE + DENSE),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True}, SPARSE + DENSE),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, SPARSE + DENSE),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}, DENSE),
        (
            "Adagrad",
            {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 0.2, "eps": 0.1},
            SPARSE + DENSE,
        ),
        ("SparseAdam", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.1, "maximize": True}, SPARSE),
    ],
)
def test_float32_follows_torch(name, options, tables, device):
    ours, theirs = (
        train(lambda params, m=module: getattr(m, name)(params, **options), F32, tables, device=device)
        for module in (hc.optim, torch.optim)
    )
    torch.testing.assert_close(ours, densified(theirs), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("SGD", {}, F16),
        ("SGD", {"momentum": 0.9}, BF16),
        ("Adagrad", {}, F16),
        ("Adagrad", {"rowwise": True}, F16),
        ("SparseAdam", {}, F32),
        ("SparseAdam", {"rowwise": True, "stochastic_rounding": False}, BF16),
    ],
)
def test_the_bits_depend_on_neither_path_nor_threads(name, options, dtype, steps_on_kernels, without_kernels):
    def run():
        tables = [*SPARSE, *DENSE, ((3000, 80), 9000), ((700, 300), None)]
        return train(lambda params: getattr(hc.optim, name)(params, lr=0.01, **options), dtype, tables)

    threaded = run()
    with hc.options(threads=1):
        torch.testing.assert_close(run(), threaded, rtol=0, atol=0)
    steps_on_kernels.undo()
    without_kernels()
    torch.testing.assert_close(run(), threaded, rtol=0, atol=0)


def test_rowwise_keeps_the_mean_square_of_a_row(device):
    param = nn.Parameter(torch.zeros(3, 2, dtype=F16, device=device))
    optimizer = hc.optim.Adagrad([param], lr=5, rowwise=True)
    param.grad = torch.sparse_coo_tensor([[2, 2]], [[1, 3], [0, 4]], (3, 2), dtype=F16, device=device)
    optimizer.step()
    assert optimizer.state[param]["sum"].tolist() == [0, 0, 25]
    torch.testing.assert_close(param.tolist(), [[0.0, 0.0], [0.0, 0.0], [-1.0, -7.0]], rtol=1e-3, atol=0)


def test_a_dense_gradient_gives_sparse_adam_every_row(device):
    def run(layout):
        param = nn.Parameter(torch.ones(4, 3, device=device))
        param.grad = layout(gradient((4, 3), F32, None, 0, device))
        hc.optim.SparseAdam([param]).step()
        return param

    assert torch.equal(run(lambda grad: grad), run(lambda grad: grad.to_sparse(1)))


def test_a_frequent_row_is_summed_wide(device):
    table = nn.Embedding(2, 8, sparse=True, dtype=F16, device=device)
    optimizer = hc.optim.Adagrad(table.parameters())
    table(torch.ones(70_000, dtype=torch.int64, device=device)).backward(table.weight.new_ones(70_000, 8))
    optimizer.step()
    assert optimizer.state[table.weight]["sum"][:, 0].tolist() == pytest.approx([0, 70_000**2])
    assert table.weight.isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (F16, 1.0, 2**-10),
        (F16, -3.0, 2**-9),
        (F16, 0.0, 2**-24),
        (F16, -(2**-20), 2**-24),
        (BF16, 1.0, 2**-7),
    ],
)
def test_rounding_is_unbiased_and_independent(dtype, start, spacing, device):
    """Each step adds a sixteenth of the spacing, so the moves of a weight are binomial."""
    torch.manual_seed(0)
    param = nn.Parameter(torch.full((200, 100), start, dtype=dtype, device=device))
    optimizer = hc.optim.SGD([param], lr=spacing / 16, momentum=1e-30 * (dtype == BF16))
    param.grad = torch.full_like(param, -1).to_sparse(1)
    for _ in range(32):
        optimizer.step()
    moves = (param.detach().double() - start) / spacing
    assert moves.mean().item() == pytest.approx(2, abs=0.04)
    assert moves.var().item() == pytest.approx(2 * 15 / 16, rel=0.1)
    for neighbours in (moves.roll(1, 0), moves.roll(1, 1)):
        assert ((moves - 2) * (neighbours - 2)).mean().abs() < 0.1


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_step_of_zero_changes_no_value(dtype, device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    param = nn.Parameter(every.clone())
    param.grad = torch.zeros_like(param)
    hc.optim.SGD([param], momentum=0.9 * (dtype == BF16)).step()
    assert torch.equal(param.isnan(), every.isnan())
    assert torch.equal(param.detach().nan_to_num().view(torch.int16), every.nan_to_num().view(torch.int16))


def test_the_seed_comes_from_torch_unless_there_are_replicas(monkeypatch):
    def run(seed):
        torch.manual_seed(seed)
        param = nn.Parameter(torch.ones(1000, dtype=F16))
        param.grad = torch.ones_like(param)
        hc.optim.SGD([param], lr=1e-4).step()
        return param

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert torch.equal(run(1), run(2))


def test_what_the_kernels_decline_gets_the_same_rule():
    """Transposed, float64, very wide, with two sparse dims, and two parameters on the same memory."""

    def run(module):
        torch.manual_seed(0)
        shared = torch.randn(6, 4)
        weights = [
            torch.randn(4, 6).T,
            torch.randn(6, 4).double(),
            torch.randn(2, 17_000),
            shared,
            shared[1:],
        ]
        params = [*map(nn.Parameter, [*weights, torch.randn(6, 4), torch.randn(4, 6).T])]
        optimizer = module.SGD(params, lr=0.1, momentum=0.9)
        for step in range(3):
            for param in params:
                param.grad = gradient(param.shape, param.dtype, 3, step)
            for param in params[-2:]:
                param.grad = param.grad.to_dense().relu().to_sparse()
            optimizer.step()
        return params

    torch.testing.assert_close(run(hc.optim), run(torch.optim))
