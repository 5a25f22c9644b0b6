import tracemalloc

import numpy as np
import pytest
import torch
from support import FEW_SEEDS, Torch, as_numpy, assert_same

import halfcat as hc
from halfcat.ops import matmul as blocks

from .reference import assert_rounded, exact, spread_out, strided, tensor

SHAPES = [
    *(((7,), (7, 3)), ((5, 7), (7,)), ((5, 7), (7, 3)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,))),
    *(((2, 5, 7), (7, 3)), ((5, 7), (2, 7, 3)), ((3, 1, 5, 7), (2, 7, 3)), ((7,), (7,))),
]


def quarters(rng, shape):
    """Values whose products add up exactly in float32."""
    return rng.integers(-8, 9, shape) / 4


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_a_matrix_times_a_few_vectors(backend, half, seed, monkeypatch):
    monkeypatch.setattr("halfcat.backends.numpy.backend.NUMPY.matmul", None)
    monkeypatch.setattr("halfcat.backends.torch.backend.TORCH.matmul", None)
    monkeypatch.setattr("halfcat.backends.torch.backend.TORCH.multiplies_halves", lambda x: False)
    rng, single = np.random.default_rng([20, seed]), backend.dtype("float32")
    for trial in range(60):
        depth = int(rng.choice([1, 5, 16, 33, 384, 5000]))
        count = int(rng.integers(1, min(max(depth // 4, 4), 64) + 1))
        rows = count + int(rng.choice([1, 3, 70, 300_000 // max(depth, 100)]))
        matrix = spread_out(rng, backend, quarters(rng, (rows, depth)), half)
        vectors = spread_out(rng, backend, quarters(rng, (depth, count)), half if count < 9 else "float32")
        a, b = (matrix, vectors) if trial % 2 else (vectors.T, matrix.T)
        expected = exact(a) @ exact(b) + 0.0
        assert_same(as_numpy(hc.math.matmul(a, b, dtype=single)), expected.astype(np.float32))
        assert_rounded(hc.math.matmul(a, b, dtype=backend.dtype(half)), expected, half)


@pytest.mark.parametrize("block", [64, 1000, blocks.CPU_BLOCK])
def test_products_in_blocks(backend, half, block, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", block)
    rng = np.random.default_rng(21)
    larger = [((90, 70), (70, 80)), ((9, 700), (700, 12)), ((2, 900), (900, 3)), ((3, 40, 30), (1, 30, 40))]
    for shapes in [*SHAPES, *larger, ((0, 7), (7, 3)), ((5, 0), (0, 3))]:
        for other, dtype in ((half, None), (half, "float32"), ("float32", None), ("float32", half)):
            a, b = (
                backend.array(quarters(rng, s), name) for s, name in zip(shapes, (half, other), strict=True)
            )
            if 0 not in shapes[0]:
                a, b = spread_out(rng, backend, exact(a), half), spread_out(rng, backend, exact(b), other)
            got = hc.math.matmul(a, b, dtype=dtype and backend.dtype(dtype))
            assert got.dtype == backend.dtype(dtype or other)
            np.testing.assert_array_equal(exact(got), exact(np.array(exact(a) @ exact(b), dtype or other)))


@pytest.mark.parametrize("cols", [1, 100])
def test_sums_neither_stall_nor_overflow(backend, half, cols):
    ones = backend.array(np.ones((100, 4096)), half)
    assert (exact(hc.math.matmul(ones, ones[:cols].T)) == 4096).all()
    large = backend.array(np.tile([256, 256, -256, -256 + 2], (100, 1)), half)
    assert (exact(hc.math.matmul(large, backend.array(np.full((4, cols), 256), half))) == 512).all()


@pytest.mark.parametrize("cols", [1, 80])
def test_a_mapped_operand_is_never_widened_whole(tmp_path, cols):
    np.save(tmp_path / "x.npy", np.ones((20_000, 512), np.float16))
    x, vectors = np.load(tmp_path / "x.npy", mmap_mode="r"), np.ones((512, cols), np.float16)
    hc.math.matmul(x[:100], vectors)
    tracemalloc.start()
    result = hc.math.matmul(x, vectors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert type(result) is np.ndarray and (result == 512).all()
    assert peak < x.nbytes / 2


def test_out(backend):
    rng = np.random.default_rng(22)
    for size in (4, 40):
        x = backend.array(quarters(rng, (size, size)))
        expected = exact(x) @ exact(x) + 0.0
        for out in (x * 0, strided(rng, backend, expected * 0, "float16", writable=True), x):
            assert hc.math.matmul(x, x, out=out) is out
            assert_rounded(out, expected, "float16")


@pytest.mark.parametrize("shapes", SHAPES)
def test_gradients_of_every_rank(shapes):
    rng = np.random.default_rng(23)
    values, results = [quarters(rng, shape) for shape in shapes], []
    for function, dtype in ((hc.math.matmul, "float16"), (torch.matmul, "float64")):
        a, b = (tensor(each, dtype).requires_grad_() for each in values)
        result = function(a, b)
        result.backward((torch.arange(result.numel()) % 5).reshape(result.shape).to(result.dtype))
        results.append([exact(each) for each in (result, a.grad, b.grad)])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("cols", [1, 70])
@pytest.mark.parametrize("dtypes", [("float16", "float16"), ("bfloat16", "float32"), ("float32", "float32")])
def test_autocast_changes_nothing(cols, dtypes, without_kernels):
    rng = np.random.default_rng(24)
    a, b = (
        Torch.array(rng.integers(0, 30, (80, 40)), dtypes[0]),
        Torch.array(rng.integers(0, 30, (40, cols)), dtypes[1]),
    )
    expected = hc.math.matmul(a, b)
    with torch.autocast("cpu"):
        assert_same(hc.math.matmul(a, b), expected)
        assert_same(torch.vmap(hc.math.matmul, (0, None))(a, b), expected)
        assert_same(hc.math.matmul(a.requires_grad_(), b).detach(), expected)
        without_kernels()
        assert_same(hc.math.matmul(a.detach(), b), expected)


def test_errors_name_their_cause(backend):
    x = backend.array(np.ones((2, 3)))
    with pytest.raises(hc.ShapeError, match=r"size 2 where the input's last size 3 .* \(2, 3\) and \(2, 3\)"):
        hc.math.matmul(x, x)
    with pytest.raises(hc.ShapeError, match="rank 1 or more"):
        hc.math.matmul(x, x[0, 0])
    with pytest.raises(hc.ShapeError, match="do not broadcast"):
        hc.math.matmul(x.reshape(2, 3, 1), x.reshape(3, 1, 2))
    with pytest.raises(TypeError, match="or float64 is needed"):
        hc.math.matmul(x, x.T, dtype=backend.dtype("int32"))
    with pytest.raises(hc.ShapeError, match=r"out has shape \(2, 3\)"):
        hc.math.matmul(x, x.T, out=x + x)
