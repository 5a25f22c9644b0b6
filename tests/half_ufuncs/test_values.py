"""Every replaced loop against the original, on every value."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import halfcat as hc
from halfcat.backends.numpy import slots
from halfcat.core.table import BFLOAT16, FLOAT16
from halfcat.kernels.ufuncs.state import FORMULAS
from halfcat.ufuncs import loops

EVERY = np.arange(1 << 16, dtype=np.uint16)
LOOPS = [*(loop for loop in FORMULAS if loop[0] != "lookup"), *((name, "e->e") for name in loops.TABLES)]


def edges(half):
    info = ml_dtypes.finfo(half)
    tiny, most = float(info.smallest_subnormal), float(info.max)
    sizes = np.array([0, tiny, float(info.smallest_normal), 2**-7, 0.5, 1, 3, 100, most, np.inf]).astype(half)
    bits = np.append(sizes.view(np.uint16), np.uint16([sizes[-1:].view(np.uint16)[0] + 1, 0x7FFF]))
    return np.concatenate([bits, bits | 0x8000]).view(half)


@pytest.fixture(params=LOOPS, ids=" ".join)
def loop(request, half):
    name, types = request.param
    with hc.options(delegate=False):
        replaced = {r.name for r in loops.replacements(FLOAT16 if half == np.float16 else BFLOAT16)}
    if types == "el->e" and half != np.float16 and not slots.bfloat16_slot(np.ldexp, types):
        pytest.skip("older ml_dtypes has no such loop")
    if name not in replaced:
        in_float32 = ("clip", "degrees", "radians")
        assert name in ((*loops.TABLES, "absolute") if half == np.float16 else in_float32)
        pytest.skip("NumPy's own loop is left alone")
    return getattr(slots.umath, name), types.partition("->")[0]


def test_every_value(loop, half, rng, same):
    """Each value in each place, beside random bits, ordinary values and scalars."""
    ufunc, inputs = loop

    def others(char):
        if char != "e":
            return [rng.integers(-70, 70, len(EVERY)).astype(char), np.dtype(char).type(-3)]
        ordinary = (rng.normal(size=len(EVERY)) * 2).astype(half)
        return [rng.permutation(EVERY).view(half), ordinary, half.type(3), half.type(0)]

    calls = []
    for place in (i for i, char in enumerate(inputs) if char == "e"):
        for args in list(zip(*map(others, inputs), strict=False))[: 1 if len(inputs) == 1 else None]:
            calls.append(partial(ufunc, *args[:place], EVERY.view(half), *args[place + 1 :]))
    same(*calls, reaches=ufunc.__name__)


def test_errors_of_single_values(loop, half, rng, same):
    """One flagged value hides the others in a large array, so here each is alone."""
    ufunc, inputs = loop
    choices = [edges(half) if char == "e" else np.array([-200, -20, 0, 20, 200], char) for char in inputs]
    cases = list(product(*(values[:: 3 if len(inputs) == 3 else 1] for values in choices)))
    if len(inputs) == 1:
        cases += [(value,) for value in EVERY[rng.integers(61) :: 61].view(half)]
    fills_table = partial(ufunc, *(np.ones(len(EVERY), values.dtype) for values in choices))
    calls = (partial(ufunc, *(np.full(256, value) for value in case)) for case in cases)
    same(fills_table, *calls, reaches=ufunc.__name__)


@pytest.mark.parametrize("name", ["power", "arctan2", "hypot", "logaddexp", "logaddexp2", "floor_divide"])
def test_estimates_on_ordinary_values(name, half, rng, same):
    """Mostly these are not doubtful, so a bound that is too tight shows here."""
    a, b = (rng.normal(size=(2, 1 << 19)) * 2.0 ** rng.integers(-3, 3, (2, 1 << 19))).astype(half)
    same(partial(getattr(np, name), abs(a) if name == "power" else a, b), reaches=name)


def test_underflow_that_rounds_up_to_a_normal_value(same):
    a, b = np.full(64, 2.0**-14 * (1 + 2.0**-10), np.float16), np.full(64, 1 - 2.0**-10, np.float16)
    with pytest.raises(FloatingPointError), np.errstate(under="raise"):
        a * b
    same(lambda: a * b, reaches="multiply")
