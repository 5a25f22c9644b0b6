import numpy as np
import pytest
import torch
from support import FEW_SEEDS, assert_same

import halfcat as hc

from ..half_math.reference import assert_rounded, exact, small_integers, tensor


def coo(indices, values, shape, dtype="float16", device="cpu"):
    """Unchecked, as torch builds them by default."""
    indices = torch.as_tensor(np.array(indices, np.int64))
    return torch.sparse_coo_tensor(indices, tensor(values, dtype), shape, check_invariants=False).to(device)


def draw_shape(rng):
    sparse = rng.integers(1, rng.choice([4, 16]), rng.integers(1, 4)).tolist()
    return sparse, [[], [], [1], [3], [64], [5, 14]][rng.integers(6)]


def draw(rng, shape, half, device):
    sparse, dense = shape
    count = int(rng.choice([0, 1, 9, 300, 300, 3000]))
    values = small_integers(rng, (count, *dense))
    result = coo([rng.integers(0, size, count) for size in sparse], values, sparse + dense, half, device)
    return result.double().coalesce().to(result.dtype) if rng.random() < 0.3 else result


def wide(x):
    return x.detach().cpu().double().to_dense().numpy()


def assert_holds(got, expected, half):
    """A dense result, or a sparse one that is truly coalesced, has these float64 values rounded once."""
    got = got.cpu()
    if got.is_sparse:
        assert got.is_coalesced()
        torch.sparse_coo_tensor(
            got.indices(), got.values(), got.shape, is_coalesced=True, check_invariants=True
        )
    assert got.dtype == getattr(torch, half)
    assert_rounded(tensor(wide(got) + 0.0, half), expected + 0.0, half)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_tensors(half, device, seed):
    rng = np.random.default_rng([0, seed])
    for _ in range(30):
        shape = draw_shape(rng)
        a, b = draw(rng, shape, half, device), draw(rng, shape, half, device)
        x, y, alpha = wide(a), wide(b), rng.choice([1, 1, -0.375])
        assert_holds(hc.sparse.coalesce(a), x, half)
        assert_holds(hc.sparse.to_dense(a), x, half)
        assert_holds(hc.sparse.add(a, b, alpha=alpha), x + alpha * y, half)
        assert_holds(hc.sparse.mul(a, 1.25), x * 1.25, half)
        assert_holds(hc.sparse.mul(a, b), x * y, half)
        dense = tensor(small_integers(rng, x.T.shape), half).permute(*reversed(range(x.ndim)))
        assert_holds(hc.sparse.add(dense.to(device), b, alpha=alpha), exact(dense) + alpha * y, half)
        dims = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
        total = hc.sparse.sum(a, dims)
        assert total.is_sparse == (not set(range(a.sparse_dim())) <= set(dims))
        assert_holds(total, x.sum(tuple(dims)), half)
        dim = int(rng.integers(-x.ndim, x.ndim))
        index = rng.integers(-x.shape[dim], x.shape[dim], rng.integers(0, 7))
        assert_holds(hc.sparse.index_select(a, dim, torch.tensor(index)), x.take(index, dim), half)


@pytest.mark.parametrize("dense", [(), (40,)])
def test_many_entries_on_any_number_of_threads(dense):
    rng = np.random.default_rng(1)
    a, b = (
        coo(rng.integers(0, 300, (2, 40_000)), small_integers(rng, (40_000, *dense)), (300, 300, *dense))
        for _ in range(2)
    )
    for threads in (1, 3):
        with hc.options(threads=threads):
            assert_holds(hc.sparse.add(a, b), wide(a) + wide(b), "float16")


@pytest.mark.parametrize(("shape", "used"), [((2**40,), 2**40), ((2**31,) * 2, 2**31), ((2**31,) * 2, 300)])
def test_more_entries_than_are_sorted_in_cache(shape, used):
    rng = np.random.default_rng(3)
    indices = rng.integers(0, used, (len(shape), 100_000))[:, rng.integers(0, 100_000, 200_000)]
    s = coo(indices, small_integers(rng, 200_000), shape)
    ours, theirs = hc.sparse.coalesce(s), s.double().coalesce()
    assert torch.equal(ours.indices(), theirs.indices()) and torch.equal(
        ours.values(), theirs.values().half()
    )


@pytest.mark.parametrize("shape", [(5000,), (500, 40)])
def test_a_few_slices_of_a_coalesced_tensor(shape):
    rng = np.random.default_rng(4)
    s = coo([rng.integers(0, size, 3000) for size in shape], small_integers(rng, 3000), shape)
    s, index = hc.sparse.coalesce(s), [0, shape[0] - 1, 7, 7, *rng.integers(0, shape[0], 30).tolist()]
    assert_holds(hc.sparse.index_select(s, 0, index), wide(s)[index], "float16")
    s._indices()[-1, -1] = shape[-1]
    with pytest.raises(IndexError, match=f"index {shape[-1]} is out of range"):
        hc.sparse.index_select(s, 0, [1])


def test_duplicates_do_not_stall(half, device):
    ones = coo([[1] * 4096], np.ones(4096), (3,), half, device)
    assert hc.sparse.coalesce(ones).values().tolist() == [4096]
    assert hc.sparse.to_dense(ones).tolist() == [0, 4096, 0]
    assert hc.sparse.sum(ones).item() == 4096


def test_entries_do_not_pile_up(device):
    s = coo([[4, 0, 2]], np.ones(3), (5,), device=device)
    for _ in range(10):
        s = hc.sparse.add(s, s)
    assert s.values().tolist() == [1024] * 3


def test_only_a_true_overflow_is_infinite(device):
    s = coo([[0, 0, 0, 1, 1, 2, 2]], [6e4, 6e4, -6e4, 6e4, 6e4, np.inf, -np.inf], (3,), device=device)
    np.testing.assert_array_equal(exact(hc.sparse.coalesce(s).values().cpu()), [6e4, np.inf, np.nan])
    assert hc.sparse.mul(s, 0.5).values()[1] == 6e4


def test_a_product_has_only_the_shared_entries(device):
    a, b = coo([[0, 1]], [np.inf, 2], (3,), device=device), coo([[2, 1, 1]], [1, 3, 4], (3,), device=device)
    product = hc.sparse.mul(a, b)
    assert (product.indices().tolist(), product.values().tolist()) == ([[1]], [14])


@pytest.mark.parametrize("shape", [(2**62,), (2**31, 2**31), (2**20, 2**20), (2**62, 1, 1)])
def test_huge_shapes(shape):
    last, first = [size - 1 for size in shape], [0] * len(shape)
    s = coo(np.array([last, first, last]).T, [1, 2, 3], shape)
    total = hc.sparse.add(s, s)
    assert (total.indices().T.tolist(), total.values().tolist()) == ([first, last], [4, 8])
    if shape != (2**20, 2**20):
        with pytest.raises((MemoryError, RuntimeError)):
            hc.sparse.to_dense(s)


@pytest.mark.parametrize("shape", [(2**60,), (2**30, 1, 2**30), (2**20, 2**20 + 1, 2**19)])
@pytest.mark.parametrize("dense", [(), (3,)])
def test_coordinates_too_wide_for_one_word(shape, dense, device):
    """Coordinates often agree in their high bits, in their low bits, or in all."""
    rng = np.random.default_rng(2)

    def drawn(count):
        indices = [
            rng.integers(0, 4, count) * (size // 4) + rng.integers(0, min(size, 4), count) for size in shape
        ]
        return coo(indices, small_integers(rng, (count, *dense)), shape + dense, device=device)

    a, b = drawn(3000), drawn(500)
    x, y = a.double().coalesce(), b.double().coalesce()
    for ours, theirs in (
        (hc.sparse.coalesce(a), x),
        (hc.sparse.add(a, b), x + y),
        (hc.sparse.mul(a, b), x * y),
    ):
        assert torch.equal(ours.indices(), theirs.coalesce().indices())
        assert torch.equal(ours.values(), theirs.coalesce().values().half())
    with pytest.raises(IndexError, match="index -1"):
        hc.sparse.coalesce(coo([[0] * 2999 + [-1]] * len(shape), np.ones(3000), shape, device=device))


def test_more_elements_than_int64_counts():
    """torch refuses to build such a tensor, so no result can be one."""
    s = coo([[2**61], [0]], [1], (2**61 + 1, 1))
    with pytest.raises(RuntimeError, match="overflow"):
        hc.sparse.index_select(s, 1, [0] * 8)


def test_no_sparse_dims(device):
    s = coo(np.zeros((0, 3)), np.ones((3, 2)), (2,), device=device)
    assert hc.sparse.coalesce(s).values().tolist() == [[3, 3]]
    assert hc.sparse.to_dense(s).tolist() == hc.sparse.mul(s, 1).values()[0].tolist() == [3, 3]
    total = hc.sparse.sum(hc.sparse.coalesce(s))
    assert not total.is_sparse and total == 6


def test_scaled_values_are_row_major(device):
    values = torch.ones(2, 3, dtype=torch.float16, device=device).T
    s = torch.sparse_coo_tensor([[0, 1, 2]], values, (3, 2), is_coalesced=True, check_invariants=True)
    assert hc.sparse.mul(s, 2).values().is_contiguous()


def test_an_index_may_change_before_the_backward_pass():
    s, index = coo([[0, 1, 2]], [1, 2, 3], (3,)).requires_grad_(), torch.tensor([0, 0])
    total = hc.sparse.sum(hc.sparse.index_select(s, 0, index))
    index.fill_(2)
    total.backward()
    assert wide(s.grad).tolist() == [2, 0, 0]


CALLS = {
    "coalesce": (hc.sparse.coalesce, lambda x: x),
    "to_dense": (hc.sparse.to_dense, lambda x: x),
    "add": (lambda s: hc.sparse.add(s, s, alpha=2), lambda x: 3 * x),
    "dense add": (lambda s: hc.sparse.add(torch.ones(s.shape).to(s.device, s.dtype), s), lambda x: 1 + x),
    "scale": (lambda s: hc.sparse.mul(s, 3), lambda x: 3 * x),
    "mul": (lambda s: hc.sparse.mul(s, s), lambda x: x * x),
    "sum": (lambda s: hc.sparse.sum(s, axis=1), lambda x: x.sum(1)),
    "total": (hc.sparse.sum, lambda x: x.sum()),
    "columns": (lambda s: hc.sparse.index_select(s, 1, [1, 1]), lambda x: x[:, [1, 1]]),
    "index_select": (lambda s: hc.sparse.index_select(s, 0, [2, 2, 1]), lambda x: x[[2, 2, 1]]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrong", [4, -1, 2**62])
def test_an_index_out_of_bounds_is_an_error(name, wrong, device):
    for indices, values in (([[1, wrong]], np.ones((2, 4))), ([[1, 0], [0, wrong]], np.ones(2))):
        with pytest.raises(IndexError, match=f"index {wrong} is out of range"):
            CALLS[name][0](coo(indices, values, (4, 4), device=device))


@pytest.mark.parametrize("name", CALLS)
def test_other_dtypes_go_to_torch(name):
    s = coo([[2, 0, 2], [1, 1, 1]], [1, 5, 2], (3, 2), "float32")
    got = CALLS[name][0](s)
    assert got.dtype == torch.float32
    assert wide(got).tolist() == CALLS[name][1](wide(s)).tolist()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("indices", [[[2, 0, 2], [1, 1, 1]], [[2, 0, 2]]])
def test_gradients_flow_and_leave_the_values_alone(name, indices, half):
    ours, dense = CALLS[name]
    s = coo(indices, [1, 5, 2] if indices[1:] else [[1, 1], [3, 5], [0, 2]], (3, 2), half).requires_grad_()
    x = torch.tensor(wide(s), requires_grad=True)
    got, expected = ours(s), dense(x)
    assert got.dtype == s.dtype
    assert wide(got).tolist() == wide(ours(s.detach())).tolist() == expected.tolist()
    weights = torch.arange(1.0, expected.numel() + 1).reshape(expected.shape)
    with hc.sparse.enable():  # autograd adds the gradients of an input that is used twice
        (hc.sparse.to_dense(got) if got.is_sparse else got).backward(weights.to(s.dtype))
    expected.backward(weights.double())
    assert wide(s.grad)[[0, 2], 1].tolist() == x.grad[[0, 2], 1].tolist()


@pytest.mark.parametrize("join", ["cat", "stack"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_joins_take_sparse_inputs(join, dim, half):
    rng = np.random.default_rng(2)
    inputs = [draw(rng, ([4, 5], [3]), half, "cpu") for _ in range(3)]
    got = getattr(hc, join)(inputs, dim)
    assert got.is_sparse
    assert_same(hc.sparse.to_dense(got), getattr(torch, join)([hc.sparse.to_dense(s) for s in inputs], dim))


def test_errors_name_their_cause():
    s = coo([[0]], [[1, 2]], (3, 2))
    with pytest.raises(TypeError, match=r"input has layout torch\.strided, but a sparse COO"):
        hc.sparse.coalesce(torch.ones(2))
    with pytest.raises(TypeError, match="other is a ndarray"):
        hc.sparse.add(s, np.ones((3, 2)))
    with pytest.raises(hc.ShapeError, match=r"other has shape \(4, 2\)"):
        hc.sparse.add(s, coo([[0]], [[1, 2]], (4, 2)))
    with pytest.raises(hc.ShapeError, match="other has 2 sparse dims"):
        hc.sparse.mul(s, coo([[0], [0]], [1], (3, 2)))
    with pytest.raises(TypeError, match="other must be a real number"):
        hc.sparse.mul(s, "2")
    with pytest.raises(hc.AxisError, match="dim 2"):
        hc.sparse.sum(s, 2)
    with pytest.raises(IndexError, match="index 3 is out of range for dim 0"):
        hc.sparse.index_select(s, 0, [3])
