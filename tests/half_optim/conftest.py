import pytest
import torch

from halfcat.optim import updates


@pytest.fixture(params=["kernels", "torch", "cuda"])
def device(request, monkeypatch, without_kernels):
    """The CPU with the kernels, the CPU with the code that other devices use, and CUDA if there is one."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if request.param == "kernels":
        request.getfixturevalue("steps_on_kernels")
    elif request.param == "torch":
        without_kernels()
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def steps_on_kernels(monkeypatch):
    """Fail the test if an update is left to torch, until ``undo()`` of the result."""
    monkeypatch.setattr(updates, "_in_torch", lambda update: pytest.fail("an update went to torch"))
    return monkeypatch
