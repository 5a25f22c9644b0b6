import platform

import ml_dtypes
import numpy as np
import pytest

import halfcat as hc
from halfcat import ufuncs


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def _outcome(call):
    """The results, and the floating-point errors that NumPy reported."""
    errors = set()
    with np.errstate(all="call", call=lambda name, flags: errors.add(name)):
        results = call()
    return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])], errors


@pytest.fixture
def on_and_off():
    """Gives the outcomes of calls with halfcat's loops and with NumPy's.

    ``reaches`` names the function of which halfcat's loop must have taken some elements.
    """

    def run(*calls, reaches):
        try:
            with hc.options(delegate=False):
                ufuncs.install()
            ufuncs.count_elements(True)
            on = [_outcome(call) for call in calls]
            assert reaches is None or reaches in {name for _, name in ufuncs.element_counts()}
        finally:
            ufuncs.count_elements(False)
            ufuncs.uninstall()
        return zip(on, map(_outcome, calls), strict=True)

    return run


@pytest.fixture
def same(on_and_off):
    """Asserts that the calls give the same bits and the same errors either way."""

    def check(*calls, reaches):
        for i, ((got, got_errors), (wanted, errors)) in enumerate(on_and_off(*calls, reaches=reaches)):
            assert got_errors == errors, f"call {i}"
            for x, y in zip(got, wanted, strict=True):
                assert (x.dtype, x.shape) == (y.dtype, y.shape)
                if x.dtype == ml_dtypes.bfloat16 and platform.machine() != "x86_64":
                    # There, which of two NaNs ml_dtypes passes on depends on their place in the row.
                    x, y = (np.where(np.isnan(z), abs(z), z) for z in (x, y))
                if x.tobytes() != y.tobytes():
                    bits = f"u{x.itemsize}"
                    np.testing.assert_array_equal(x.view(bits), y.view(bits), f"call {i}")

    return check
