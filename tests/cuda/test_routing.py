"""Tensors that torch itself marks as CUDA tensors, met by the real route, with or without a GPU.

DLPack makes them, over CPU memory, so the interpreter can stand in for their device. torch cannot work on
them: a call that is handed to torch is only noted.
"""

import ctypes
from pathlib import Path

import pytest
import torch
from support import run_python
from torch._subclasses import FakeTensorMode
from torch.utils import dlpack

import halfcat as hc
from halfcat.backends.torch import internals
from halfcat.backends.torch.backend import TORCH
from halfcat.core.modes import CAT
from halfcat.core.status import ON_DEVICE, UNSUPPORTED, UNSUPPORTED_OUT
from halfcat.dispatch import run
from halfcat.ops.copy import CUTS, JOINS
from halfcat.ops.pad import PADS

DLPACK_CUDA = 2


def disguised(tensor, index=0):
    """The same memory, as a tensor on ``cuda:index``."""
    capsule = dlpack.to_dlpack(tensor)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = DLPACK_CUDA, index  # the field after the data
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        return dlpack.from_dlpack(capsule)


def test_the_keys_of_cuda_tensors_are_derived_rightly():
    keys = internals.on_device(internals.probe(), "cuda")
    assert internals._keys(disguised(torch.ones(1))) == keys.normal_keys
    with torch.inference_mode():
        assert internals._keys(disguised(torch.ones(1))) == keys.inference_keys


def test_the_cpu_kernels_never_take_a_cuda_tensor():
    x, target, cat, cut = torch.ones(4), torch.zeros(8), JOINS[CAT], CUTS[CAT]

    def status(operation, out, *args):
        return TORCH.builtins[operation.builtin](operation.spec, out, args)

    with hc.options(delegate=False):
        hc.split(hc.cat(list(hc.pad_stack([x]))), 2)
        assert status(cat, None, [disguised(x), x], 0, None) == ON_DEVICE
        assert status(cat, None, [x, disguised(x)], 0, None) == ON_DEVICE
        assert status(cat, disguised(target), [x, x], 0, None) == UNSUPPORTED_OUT
        assert status(cut, target.split(4), disguised(torch.ones(8)), 0, (4, 4)) == ON_DEVICE
        assert status(cut, None, disguised(x), 0, (2, 2)) == ON_DEVICE
        assert status(PADS["left"], None, [x, disguised(x)], x[0], 1, None, 1) == ON_DEVICE
    assert not target.any()


def test_cuda_tensors_reach_the_triton_kernels(interpreted, kernels_only):
    x, whole, pieces = torch.arange(6.0), torch.zeros(12), [torch.zeros(5), torch.zeros(7)]
    hc.cat([disguised(x, 1)] * 2, out=disguised(whole, 1))
    hc.split(disguised(whole), [5, 7], out=[disguised(piece) for piece in pieces])
    assert whole.tolist() == torch.cat(pieces).tolist() == x.tolist() * 2


@pytest.mark.parametrize(("first", "second"), [(0, 1), (0, None), (None, 0)])
def test_mixed_devices_reach_no_kernel_and_the_error_names_the_input(first, second, interpreted, monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("Expected all tensors to be on the same device")

    monkeypatch.setattr(TORCH, "plain_joins", (refuse, refuse))
    memory = torch.zeros(4)
    x, y, out = (
        tensor if index is None else disguised(tensor, index)
        for tensor, index in ((torch.ones(2), first), (torch.ones(2), second), (memory, second))
    )
    with hc.options(delegate=False):
        assert run(JOINS[CAT], TORCH, None, ([x, y], 0, None)) == (None, UNSUPPORTED)
        with pytest.raises(RuntimeError, match=f"input 2 is on {y.device}, but input 0 is on {x.device}"):
            hc.cat([x, x, y])
        with pytest.raises(RuntimeError, match=f"out is on {y.device}, but input 0 is on {x.device}"):
            hc.cat([x, x], out=out)
    assert not memory.any()


def test_a_cpu_tensor_or_a_fake_one_is_given_no_launcher():
    with hc.options(delegate=False):
        mixed = [torch.ones(2), disguised(torch.ones(2))]
        assert run(JOINS[CAT], TORCH, None, (mixed, 0, None)) == (None, UNSUPPORTED)
        with FakeTensorMode():
            fake = torch.empty(2, device="cuda")
        assert TORCH.run_on_device("join", CAT, None, ([fake, fake], 0, None), True) == UNSUPPORTED


def test_a_call_that_no_regime_takes_loads_nothing():
    printed = run_python(
        f"""
        import runpy, sys, torch, halfcat as hc
        from halfcat.kernels.cuda import regimes
        from halfcat.backends.torch.backend import TORCH
        from halfcat.padding import pad_stack

        regimes.DEFAULT_JOINS.clear(), regimes.DEFAULT_CUTS.clear()
        sys.path.append({str(Path(__file__).parents[1])!r})
        x = runpy.run_path({__file__!r})["disguised"](torch.ones(1024, 1024))
        TORCH.join = TORCH.cut = lambda *arguments: "torch"
        TORCH.pad = lambda *arguments: x
        print(hc.cat([x, x]), hc.stack([x, x], dtype=torch.half), hc.split(x, 2), pad_stack([x, x]))
        print(sorted({{"triton", "numba", "llvmlite", "halfcat.backends.torch.cuda"}} & set(sys.modules)))
    """,
        HALFCAT_DELEGATE="1",
    )
    assert printed.splitlines() == ["torch torch torch torch", "[]"]
