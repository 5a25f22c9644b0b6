import gc
from collections import UserDict

import pytest
from support import BACKENDS

import halfcat as hc
from halfcat.backends.numpy.backend import NUMPY
from halfcat.backends.torch.backend import TORCH
from halfcat.core.status import UNAVAILABLE


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Without it, each full collection spends half a second on the objects of torch and other libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=BACKENDS.values(), ids=list(BACKENDS))
def backend(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["kernels", "default"])
def any_path(request):
    with hc.options(delegate=request.param):
        yield


@pytest.fixture
def kernels_only(monkeypatch):
    """Fail the test if a join or cut is handed to NumPy or torch."""

    def refuse(*arguments):
        pytest.fail("the call went to the library")

    for target in (NUMPY, TORCH):
        for method in ("join", "cut", "cut_into"):
            monkeypatch.setattr(target, method, refuse)
        monkeypatch.setattr(target, "plain_joins", (refuse, refuse))
    with hc.options(delegate=False):
        yield


@pytest.fixture
def without_kernels(monkeypatch):
    """A function that makes every builtin decline every call, for the rest of the test."""

    class Declining(UserDict):
        def get(self, builtin):
            return lambda *arguments: UNAVAILABLE

    def switch():
        for target in (NUMPY, TORCH):
            monkeypatch.setattr(target, "builtins", Declining())

    return switch
