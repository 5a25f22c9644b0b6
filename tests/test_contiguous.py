import numpy as np
import pytest
import torch
from support import FEW_SEEDS, as_numpy, assert_same, dense, draw_layout, draw_shape, laid_out

import halfcat as hc


def row_major(backend, x):
    return (
        np.array(x, order="C") if backend.name == "numpy" else x.clone(memory_format=torch.contiguous_format)
    )


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_any_layout_becomes_row_major(backend, any_path, seed):
    rng = np.random.default_rng(seed)
    for rank in (0, 1, 2, 4, 5):
        shape = draw_shape(rng, rank, 200)
        x = (
            laid_out(rng, backend, shape, "float16", draw_layout(rng, backend, rank))[0]
            if rank
            else backend.array(2)
        )
        assert_same(hc.contiguous(x), row_major(backend, x))
        out = backend.array(np.zeros(shape))
        assert hc.contiguous(x, out=out) is out
        assert_same(out, row_major(backend, x))


def test_it_reaches_the_kernels_and_casts(backend, kernels_only, monkeypatch):
    monkeypatch.setattr("halfcat.copying._Contiguous.fallback", None)
    x = backend.permute(dense(np.random.default_rng(0), backend, (2, 64, 64, 32)), (0, 3, 1, 2))
    assert_same(hc.contiguous(x), row_major(backend, x))
    wide = hc.contiguous(x, dtype=backend.dtype("float32"))
    assert_same(wide, row_major(backend, backend.cast(x, "float32")), any_nan=True)


def test_it_always_copies_and_makes_any_cast(backend, any_path):
    x = backend.array([[1.5, 2.5]])
    hc.contiguous(x)[0, 0] = 9
    assert hc.contiguous(x, dtype=backend.dtype("int32")).tolist() == [[1, 2]]
    assert hc.contiguous(x[0, :0]).shape == (0,)


def test_out_may_be_the_inputs_own_memory(backend, any_path):
    x = backend.array([[1, 2], [3, 4]])
    assert as_numpy(hc.contiguous(x.T, out=x)).tolist() == [[1, 3], [2, 4]]


def test_errors(backend, any_path):
    x = backend.array([[1, 2]])
    with pytest.raises(hc.ShapeError, match=r"out has shape \(2, 1\), but shape \(1, 2\)"):
        hc.contiguous(x, out=backend.array([[0], [0]]))
    with pytest.raises(TypeError, match="not both"):
        hc.contiguous(x, dtype=x.dtype, out=backend.array([[0, 0]]))


def test_gradients(any_path):
    x = torch.ones(2, 3, requires_grad=True)
    weights = torch.arange(6.0).view(3, 2)
    (hc.contiguous(x.T, dtype=torch.float16) * weights).sum().backward()
    assert torch.equal(x.grad, weights.T)
