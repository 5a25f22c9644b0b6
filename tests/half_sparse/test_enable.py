import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import halfcat as hc
from halfcat.sparse import overrides


@pytest.fixture
def enabled():
    with hc.sparse.enable():
        yield


def ones_at(rows, dtype):
    return torch.sparse_coo_tensor([rows], torch.ones(len(rows), dtype=dtype), (3,), check_invariants=True)


def is_enabled():
    return ones_at([1] * 4096, torch.float16).coalesce().values().item() == 4096


@pytest.mark.filterwarnings("error")
def test_the_kernels_stay_until_every_handle_is_removed():
    assert not is_enabled()
    first = hc.sparse.enable()
    with hc.sparse.enable():
        first.remove()
        first.remove()
        assert is_enabled()
    assert not is_enabled()
    with pytest.raises(NotImplementedError):
        ones_at([1], torch.float16) + ones_at([1], torch.float16)


def test_the_operators_of_torch(half, enabled):
    dtype = getattr(torch, half)
    s, many = ones_at([2, 0, 1], dtype), ones_at([1] * 4096, dtype)
    for _ in range(10):
        s = s + s
    assert s.values().tolist() == [1024] * 3
    assert (s - many).values().tolist() == [1024, -3072, 1024]
    assert s.add_(s, alpha=-0.5).values().tolist() == [512] * 3
    assert many.to_dense().tolist() == [0, 4096, 0]
    assert torch.sparse.sum(many).item() == 4096
    assert (torch.zeros(3, dtype=dtype) + many).tolist() == [0, 4096, 0]
    strided = torch.zeros(3, 2, dtype=dtype)
    strided[:, 1].add_(many, alpha=2)
    assert strided.tolist() == [[0, 0], [0, 8192], [0, 0]]


def test_what_is_left_to_torch_is_unchanged():
    def outcomes():
        s, weight = ones_at([1, 1, 0], torch.float32), torch.ones(3, 2, requires_grad=True)
        torch.embedding(weight, torch.tensor([1, 1, 0]), 0, True).sum().backward()
        with pytest.raises(RuntimeError) as error:
            torch.ones(4).half() + s.half()
        results = [
            (s + s)._values(),
            s.coalesce().values(),
            torch.ones(3).add(s.half(), alpha=2),
            weight.grad,
        ]
        return [result.tolist() for result in results], str(error.value)

    expected = outcomes()
    with hc.sparse.enable():
        assert outcomes() == expected


def test_gradients_flow_through_a_sparse_sum(enabled):
    s = ones_at([0, 2], torch.float16).requires_grad_()
    torch.sparse.sum(s + s).backward()
    assert s.grad.to_dense().tolist() == [2, 0, 2]


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_of_a_frequent_row(half, sparse, enabled):
    embedding = torch.nn.Embedding(3, 8, sparse=sparse, padding_idx=2).to(getattr(torch, half))
    for _ in range(2):
        embedding(torch.tensor([1] * 4096 + [0, 2], dtype=torch.int32)).sum().backward()
    assert embedding.weight.grad.to_dense()[:, 0].tolist() == [2, 8192, 0]


def test_scaling_by_frequency(enabled):
    embedding = torch.nn.Embedding(3, 2, scale_grad_by_freq=True).half()
    embedding(torch.tensor([[1] * 3000, [0] * 3000])).sum().backward()
    assert embedding.weight.grad[:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_with_momentum_tracks_float32(enabled, nesterov):
    weights = []
    for dtype in (torch.float32, torch.float16):
        torch.manual_seed(0)
        embedding = torch.nn.Embedding(20, 8, sparse=True).to(dtype)
        optimizer = torch.optim.SGD(embedding.parameters(), lr=0.01, momentum=0.9, nesterov=nesterov)
        for _ in range(20):
            optimizer.zero_grad()
            for _ in range(2):
                embedding(torch.randint(20, (6,))).float().square().sum().backward()
            optimizer.step()
        weights.append(embedding.weight.detach().float())
    assert optimizer.state[embedding.weight]["momentum_buffer"]._nnz() <= 20
    torch.testing.assert_close(*weights, rtol=0, atol=0.01)


def test_the_example_tracks_float32():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sparse_embedding.py"))
    single = example["train"](torch.float32, steps=20)
    with hc.sparse.enable():
        half = example["train"](torch.float16, steps=20)
    assert single[-1] < 0.7 * single[0]
    assert half == pytest.approx(single, rel=0.01)


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
@pytest.mark.parametrize("closure", [None, "positional", "keyword"])
def test_optimizers_that_would_ruin_a_table_are_stopped(name, closure):
    table = torch.nn.Embedding(3, 2, sparse=True, dtype=torch.float16)
    optimizer, before = getattr(torch.optim, name)(table.parameters()), table.weight.clone()

    def backward():
        (table(torch.tensor([1])).sum() * 1e-4).backward()

    with hc.sparse.enable(), pytest.raises(RuntimeError, match=f"hc.optim.{name}"):
        optimizer.step(closure=backward) if closure == "keyword" else optimizer.step(
            backward if closure else backward()
        )
    assert torch.equal(table.weight, before)
    optimizer.step()
    assert not table.weight.isfinite().all()


def test_adagrad_on_dense_float16_is_stopped_only_if_it_divides_by_zero(enabled):
    table = torch.nn.Embedding(3, 2, dtype=torch.float16)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"hc\.optim\.Adagrad"):
        torch.optim.Adagrad(table.parameters()).step()
    assert torch.optim.Adagrad(table.parameters(), eps=1e-4).step(lambda: 7) == 7
    torch.optim.Adagrad(table.float().parameters()).step()
    assert table.weight.isfinite().all()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("cpu"),
    "dispatch": Passing,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernels", [True, False])
def test_a_step_under_a_mode_touches_only_its_rows(mode, kernels, enabled, without_kernels):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(50_000, 64).bfloat16(), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 1)
    if not kernels:
        without_kernels()
    with MODES[mode]():
        table(torch.tensor([5] * 512)).sum().backward()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < table.weight.nbytes / 4
    assert table.weight[4:7, 0].tolist() == [0, -512, 0]


def fail(*args, **kwargs):
    raise TypeError("it has changed")


@pytest.mark.parametrize("broken", [None, fail], ids=["missing", "failing"])
@pytest.mark.parametrize(
    "path",
    [
        "torch.library.Library._destroy",
        "torch.library.get_kernel",
        "torch._C._SafeKernelFunction.call_boxed",
        "torch.Tensor._values",
    ],
)
def test_a_torch_that_has_changed_is_left_as_it_was(path, broken, monkeypatch):
    def registrations():
        return [torch._C._dispatch_dump(f"aten::{name}") for name, _ in overrides._KERNELS]

    before = registrations()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="does not work with torch"):
        patch.setattr(path, broken)
        hc.sparse.enable()
    assert registrations() == before
    with hc.sparse.enable():
        assert is_enabled()


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_of_a_row_in_many_bags(half, sparse, enabled):
    bag = torch.nn.EmbeddingBag(3, 8, sparse=sparse, padding_idx=2, dtype=getattr(torch, half))
    bag(torch.tensor([[1, 0, 2]] * 8192)).sum().backward()
    assert bag.weight.grad.to_dense()[:, 0].tolist() == [4096, 4096, 0]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding", [None, 0, 4])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean"])
@pytest.mark.parametrize("last", [False, True])
def test_the_gradient_of_bags_is_that_of_float64(mode, padding, sparse, last, enabled):
    """The first bag, one in the middle and the last are empty, and one may hold only padding."""

    def gradient(dtype, ids, offsets):
        weight = torch.ones(5, 3, dtype=dtype, requires_grad=True)
        options = {"sparse": sparse, "padding_idx": padding, "include_last_offset": last}
        if mode == "weighted":
            options["per_sample_weights"] = torch.arange(len(ids), dtype=dtype)
        bags = torch.nn.functional.embedding_bag(
            ids, weight, offsets, mode=mode.replace("weighted", "sum"), **options
        )
        bags.backward(torch.arange(4 * len(bags), dtype=dtype).view(-1, 4)[:, 1:])
        assert weight.grad.is_sparse == sparse
        return weight.grad.to_dense().double()

    for ids in (torch.tensor([1, 0, 1, 0, 0, 4, 3]), torch.zeros(7, dtype=torch.int32)):
        offsets = torch.tensor([0, 0, 3, 3, 5, 7] + [7] * last, dtype=ids.dtype)
        ours, theirs = (gradient(dtype, ids, offsets) for dtype in (torch.float16, torch.float64))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
