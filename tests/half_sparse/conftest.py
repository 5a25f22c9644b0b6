import pytest
import torch

from halfcat.sparse import entries


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture(params=["kernels", "torch", "cuda"])
def device(request, monkeypatch, without_kernels):
    """The CPU with the kernels, the CPU with the code that other devices use, and CUDA if there is one."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if request.param == "kernels":
        in_torch = entries.merge_in_torch

        def only_if_empty(shape, lists, *rest):
            result = in_torch(shape, lists, *rest)  # which names a wrong index
            assert any(part.numel() == 0 for pair in lists for part in pair), "it went to torch"
            return result

        monkeypatch.setattr(entries, "merge_in_torch", only_if_empty)
    elif request.param == "torch":
        without_kernels()
    return "cuda" if request.param == "cuda" else "cpu"
