"""Dask arrays pass through a join and stay lazy."""

import dask
import dask.array as da
import numpy as np
import pytest

import halfcat as hc


def refuse(*arguments, **options):
    pytest.fail("a Dask array was computed")


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("numpy_first", [False, True])
def test_cat_stays_lazy(any_path, dim, numpy_first):
    values = np.arange(60_000, dtype="f4").reshape(200, 300)
    lazy = da.from_array(values, chunks=100)
    with dask.config.set(scheduler=refuse):
        result = hc.cat([values if numpy_first else lazy, lazy + 1], dim)
    assert isinstance(result, da.Array)
    np.testing.assert_array_equal(result.compute(), np.concatenate([values, values + 1], dim), strict=True)


def test_arrays_larger_than_memory_are_only_described():
    huge = da.zeros((10**6, 10**6), dtype="f2", chunks=(10**5, 10**6))
    with dask.config.set(scheduler=refuse):
        assert hc.cat([huge, huge]).shape == (2 * 10**6, 10**6)
        assert hc.stack([huge, huge], -1).shape == (10**6, 10**6, 2)
        with pytest.raises(hc.ShapeError, match="input 1 has size 5 in dim 1"):
            hc.cat([huge, huge[:, :5]])
