import pytest

from halfcat.math import on_numpy, on_torch


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture
def math_kernels(monkeypatch):
    """Fail the test if a call of ``hc.math`` is handed to the backend."""
    for side in (on_numpy, on_torch):
        monkeypatch.setattr(side, "compute", lambda *arguments: pytest.fail("the call went to the backend"))
