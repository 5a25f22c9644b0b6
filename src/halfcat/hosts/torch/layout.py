"""All that halfcat knows of torch's private memory layout, found and proved at first use.

Tensors are read and made through torch's stable C shim. The shim cannot say whether a tensor is lazily
negated, conjugated or otherwise special, nor give a resizable storage memory of ours. Those two jobs
need the offsets here. Where they cannot be proved against the public accessors, torch does all the work.
"""

import ctypes
from typing import NamedTuple

import torch

#: Where a Python tensor holds its ``at::Tensor``, whose address is the shim's handle.
HANDLE_OFFSET = object.__basicsize__
# How many words of each struct are searched. Neither struct is shorter in any release.
_TENSOR_WORDS, _STORAGE_WORDS = 24, 8

#: The functions that compiled code calls, under the names that it knows them by.
FUNCTIONS = {
    "dim": "aoti_torch_get_dim",
    "sizes": "aoti_torch_get_sizes",
    "strides": "aoti_torch_get_strides",
    "dtype": "aoti_torch_get_dtype",
    "device_index": "aoti_torch_get_device_index",
    "storage_offset": "aoti_torch_get_storage_offset",
    "storage_size": "aoti_torch_get_storage_size",
    "const_data": "torch_get_const_data_ptr",
    "mutable_data": "torch_get_mutable_data_ptr",
    "grad_enabled": "aoti_torch_grad_mode_is_enabled",
    "empty_strided": "aoti_torch_empty_strided",
    "reinterpret": "aoti_torch__reinterpret_tensor",
    "narrow": "aoti_torch_aten_narrow",
    "delete": "aoti_torch_delete_tensor_object",
    "parallel_for": "torch_parallel_for",
    # The two C++ functions that every torch extension links against.
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "wrap": "_Z16THPVariable_WrapRKN2at10TensorBaseE",
}


class Layout(NamedTuple):
    """Positions count words. The key sets are those of plain CPU tensors."""

    key_set: int  # in a TensorImpl
    storage: int
    data: int  # in a StorageImpl
    deleter: int
    context: int
    nbytes: int
    normal_keys: int
    inference_keys: int
    cuda_key: int  # the bit that CUDA tensors have and CPU tensors lack


def library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _backend_keys(device_type: str) -> int:
    """The keys that tell where a dense tensor lies."""
    name = device_type.upper()
    dense, autocast = (getattr(torch._C.DispatchKey, prefix + name) for prefix in ("", "Autocast"))
    return torch._C.DispatchKeySet(dense).raw_repr() | torch._C.DispatchKeySet(autocast).raw_repr()


def on_device(layout: Layout, device_type: str) -> Layout:
    """The layout with the key sets of plain tensors of another device type."""
    change = _backend_keys("cpu") ^ _backend_keys(device_type)
    return layout._replace(
        normal_keys=layout.normal_keys ^ change, inference_keys=layout.inference_keys ^ change
    )


def _search(tensor: torch.Tensor, inference: torch.Tensor) -> Layout:
    storage = tensor.untyped_storage()
    if _words(id(tensor) + HANDLE_OFFSET, 1) != [tensor._cdata]:
        raise ValueError("a Python tensor does not start with its TensorImpl")
    fields = _words(tensor._cdata, _TENSOR_WORDS)
    owned = _words(storage._cdata, _STORAGE_WORDS)
    # The data's address, then a unique_ptr: the same address and a deleter, in the C++ library's order.
    data = owned.index(storage.data_ptr())
    context = owned.index(storage.data_ptr(), data + 1, data + 3)
    deleter = 2 * data + 3 - context
    positions = (fields.index(_keys(tensor)), fields.index(storage._cdata), data, deleter, context)
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA).raw_repr() & ~_keys(tensor)
    return Layout(*positions, owned.index(storage.nbytes()), _keys(tensor), _keys(inference), cuda)


def discover() -> Layout | None:
    """The layout, if two different tensors agree on it and a negated view is told from a plain one.

    No torch mode may be active.
    """
    try:
        for name in FUNCTIONS.values():
            getattr(library(), name)
        with torch.inference_mode():
            inference = torch.empty(1)
        with torch.inference_mode(False):
            first, second = torch.empty(1237, dtype=torch.int8), torch.empty(5, 701, dtype=torch.float16)
            negated = torch.zeros(1, dtype=torch.complex64).conj().imag
        layout = _search(first, inference)
        seen = _words(negated._cdata, _TENSOR_WORDS)[layout.key_set]
        proved = layout == _search(second, inference) and seen == _keys(negated) != layout.normal_keys
    except (AttributeError, OSError, ValueError):
        return None
    return layout if proved else None
