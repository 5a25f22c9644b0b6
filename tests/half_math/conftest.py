import pytest

from halfcat.ops.math import Composite, MathOperation


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture
def math_kernels(monkeypatch):
    """Fail the test if a call of ``hc.math`` is handed to NumPy or torch."""
    for family in {*MathOperation.__subclasses__()} - {Composite}:
        monkeypatch.setattr(family, "compute", lambda *_, **__: pytest.fail("the call went to the library"))
