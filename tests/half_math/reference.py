"""Float64 answers, and their rounding to a half type by a search of its values and not by any cast."""

from functools import cache

import numpy as np
from support import Torch, as_numpy, draw_layout, laid_out

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


def exact(x):
    """An array or tensor of any dtype as a float64 NumPy array."""
    with np.errstate(invalid="ignore"):
        return as_numpy(x).astype(np.float64)


@cache
def _ladder(dtype):
    """The magnitudes in order of their bits, with infinity standing at the next power of two."""
    values = exact(EVERY_PATTERN[: 1 << 15].view(dtype))
    finite = values[np.isfinite(values)]
    return np.append(finite, 2 * finite[-1] - finite[-2])


def nearest(values, dtype):
    """Round float64 values to the nearest ``dtype``, ties to even."""
    values, ladder = np.asarray(values, np.float64), _ladder(dtype)
    size = np.abs(values)
    above = np.searchsorted(ladder, size).clip(1, len(ladder) - 1)
    middle = (ladder[above - 1] + ladder[above]) / 2
    bits = np.where((size < middle) | ((size == middle) & (above % 2 == 1)), above - 1, above)
    bits = np.where(np.isnan(values), 0x7FFF, bits) | np.signbit(values) << 15
    return np.array(bits, np.uint16).view(dtype)


def assert_rounded(got, expected, dtype):
    """``got`` has the bits of the float64 ``expected`` rounded once, where any NaN may stand for another."""
    got, expected = as_numpy(got), nearest(expected, dtype)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = (got.view(np.uint16) == expected.view(np.uint16)) | (
        np.isnan(exact(got)) & np.isnan(exact(expected))
    )
    assert same.all(), f"{(~same).sum()} differ: {got[~same][:5]} for {expected[~same][:5]}"


def in_backend(backend, array):
    array = np.array(array, order="C")
    return backend.from_bytes(array.reshape(-1).view(np.uint8), array.dtype.name).reshape(array.shape)


def strided(rng, backend, values, dtype, *, writable=False):
    """An array of a random layout that holds ``values``, or, on its broadcast axes, the first of them."""
    layout = draw_layout(rng, backend, values.ndim, writable=writable)
    order, steps, margins = layout
    values = values[tuple(slice(None if step else 1) for step in steps)]
    view, _ = laid_out(rng, backend, values.shape, dtype, (order, np.where(steps, steps, 1), margins))
    view[...] = in_backend(backend, values.astype(dtype))
    return view


def spread_out(rng, backend, values, dtype):
    """As ``strided``, broadcast back to the shape of ``values``."""
    return backend.broadcast(strided(rng, backend, values, dtype), values.shape)


def small_integers(rng, shape):
    """Values whose sums are exact in any order, so that only the last rounding shows."""
    return rng.integers(-100, 128, shape).astype(np.float64)


def tensor(values, dtype):
    return in_backend(Torch, np.asarray(values).astype(dtype))
