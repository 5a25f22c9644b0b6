import pytest
import torch

from halfcat.math import on_torch
from halfcat.sparse import entries


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture(params=["kernels", "torch", "cuda"])
def device(request, monkeypatch):
    """The CPU with the kernels, the CPU with the code that other devices use, and CUDA if there is one."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if request.param == "kernels":
        in_torch = entries.merge_in_torch

        def only_if_empty(shape, lists, *rest):
            assert any(part.numel() == 0 for pair in lists for part in pair), "it went to torch"
            return in_torch(shape, lists, *rest)

        monkeypatch.setattr(entries, "merge_in_torch", only_if_empty)
    elif request.param == "torch":
        monkeypatch.setattr(on_torch, "suits_kernels", lambda args: False)
        monkeypatch.setattr(entries, "_on_kernels", lambda *arguments: None)
        monkeypatch.setattr("halfcat.math.route._known", {})
    return "cuda" if request.param == "cuda" else "cpu"
