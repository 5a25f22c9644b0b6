import pytest

import halfcat as hc


@pytest.fixture
def gather_kernels_only(monkeypatch):
    """Fail the test if NumPy or torch reads a column or shuffles."""

    def refuse(*arguments):
        pytest.fail("the call went to the library")

    monkeypatch.setattr("halfcat.sources.columns.Column.read", refuse)
    monkeypatch.setattr("halfcat.data.order._by_numpy", refuse)
    with hc.options(delegate=False):
        yield


@pytest.fixture(params=["kernels", "fallback"])
def either_path(request, without_kernels):
    """Run the test on the kernels alone, and again as if they could not be compiled."""
    request.getfixturevalue("gather_kernels_only") if request.param == "kernels" else without_kernels()
