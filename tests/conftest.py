import pytest
from support import BACKENDS

import halfcat as hc
from halfcat.backends.numpy.backend import NUMPY
from halfcat.backends.torch.backend import TORCH


@pytest.fixture(params=BACKENDS.values(), ids=list(BACKENDS))
def backend(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["kernels", "default"])
def any_path(request):
    with hc.options(delegate=request.param):
        yield


@pytest.fixture
def kernels_only(monkeypatch):
    """Fail the test if a join or cut is handed to the backend."""

    def refuse(*arguments):
        pytest.fail("the call went to the backend")

    for target in (NUMPY, TORCH):
        for method in ("join_itself", "cut_itself", "fill_pieces"):
            monkeypatch.setattr(target, method, refuse)
        monkeypatch.setattr(target, "plain_joins", (refuse, refuse))
    with hc.options(delegate=False):
        yield
