"""All that halfcat knows of torch's private functions and memory layout, found and proved at first use.

Tensors are made through torch's stable C shim. The shim cannot say whether a tensor is lazily negated,
conjugated or otherwise special, nor give a resizable storage memory of ours, and reading a tensor through
it takes several times as long as copying a small one. Those jobs need the offsets here. Where they cannot be
proved against the public accessors, torch does all the work.
"""

import ctypes
from collections.abc import Callable
from operator import call
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from halfcat.backends.torch.offsets import HANDLE_OFFSET, INLINE_RANK, Offsets
from halfcat.errors import KernelsUnavailable

# How many words of each struct are searched. Neither struct is shorter in any release.
_TENSOR_WORDS, _STORAGE_WORDS = 24, 8

#: The functions that compiled code calls, under the names that it knows them by.
FUNCTIONS = {
    "device_index": "aoti_torch_get_device_index",
    "const_data": "torch_get_const_data_ptr",
    "mutable_data": "torch_get_mutable_data_ptr",
    "grad_enabled": "aoti_torch_grad_mode_is_enabled",
    "empty_strided": "aoti_torch_empty_strided",
    "reinterpret": "aoti_torch__reinterpret_tensor",
    "delete": "aoti_torch_delete_tensor_object",
    # The two C++ functions that every torch extension links against.
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "wrap": "_Z16THPVariable_WrapRKN2at10TensorBaseE",
}


class ModeTests(NamedTuple):
    """While any of these is true, torch has to see the call."""

    has_function_mode: Callable[[], Any]
    has_dispatch_mode: Callable[[], Any]
    is_transformed: Callable[[], Any]
    is_jit_tracing: Callable[[], Any]


def _find_mode_tests() -> tuple[ModeTests, Exception | None]:
    """The tests; or, if one fails, stand-ins that send every call to torch, and the cause."""
    try:
        tests = ModeTests(
            torch._C._is_torch_function_mode_enabled,
            torch._C._len_torch_dispatch_stack,
            torch._C._are_functorch_transforms_active,
            torch._C._is_tracing,
        )
        for answer in (*map(call, tests), forward_ad._current_level):
            int(answer)
    except Exception as error:
        return ModeTests(*[lambda: True] * len(ModeTests._fields)), error
    return tests, None


MODE_TESTS, MODE_TESTS_FAILURE = _find_mode_tests()
#: The Python objects that compiled code uses, under the names that it knows them by.
OBJECTS = {
    "Tensor": torch.Tensor,
    "Parameter": torch.nn.Parameter,
    "mode_tests": MODE_TESTS,
    "inference": torch.is_inference_mode_enabled,
    "forward_ad": vars(forward_ad),
    "forward_level": "_current_level",
    "increment_version": torch.autograd.graph.increment_version,
}


def in_forward_ad() -> bool:
    return MODE_TESTS_FAILURE is not None or forward_ad._current_level >= 0


def in_mode() -> bool:
    return any(map(call, MODE_TESTS)) or in_forward_ad()


def hides_values() -> bool:
    """Whether a mode is active under which tensors may have no values."""
    return bool(MODE_TESTS.has_dispatch_mode() or MODE_TESTS.is_transformed() or MODE_TESTS.is_jit_tracing())


def under_vmap(function: Callable[[list[Any], list[bool]], Any], args: tuple[Any, ...]) -> Any:
    """Call ``function`` outside the innermost transform, if that is a ``vmap`` over some of ``args``.

    It gets the arguments and which of them are batched. Those have the samples on dim 0, as has its result.
    Returns None if it does, or is not called.
    """
    try:
        private = torch._C._functorch
        level, wrap = private.current_level(), private._add_batch_dim
        pairs = [private._unwrap_batched(x, level) if torch.is_tensor(x) else (x, None) for x in args]
        # A level below -1 is that of a finished transform, whose tensor may still hold a batch of this one.
        is_stale = any(torch.is_tensor(x) and private.maybe_get_level(x) < -1 for x, _ in pairs)
        if is_stale or all(dim is None for _, dim in pairs):
            return None
        enter, layer = private.push_dynamic_layer_stack, private.pop_dynamic_layer_stack()
    except (AttributeError, TypeError, RuntimeError):
        return None
    try:
        result = function([x.movedim(d, 0) if d else x for x, d in pairs], [d is not None for _, d in pairs])
    finally:
        enter(layer)
    return None if result is None else wrap(result, 0, level)


def original(name: str) -> Any:
    """A function of torch's own, even if the program has assigned one of halfcat's to its name."""
    return getattr(getattr(torch._C, "_VariableFunctions", torch), name)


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


def on_device(offsets: Offsets, device_type: str) -> Offsets:
    """The layout with the key sets of plain tensors of another device type."""
    change = _backend_keys("cpu") ^ _backend_keys(device_type)
    return offsets._replace(
        normal_keys=offsets.normal_keys ^ change, inference_keys=offsets.inference_keys ^ change
    )


def _search(tensor: torch.Tensor, inference: torch.Tensor) -> Offsets:
    """The tensor's rank, offset and number of elements must occur nowhere else in its struct."""
    storage = tensor.untyped_storage()
    if _words(id(tensor) + HANDLE_OFFSET, 1) != [tensor._cdata]:
        raise ValueError("a Python tensor does not start with its TensorImpl")
    fields = _words(tensor._cdata, _TENSOR_WORDS)
    rank, dtype = fields.index(tensor.ndim), fields.index(tensor.numel()) + 1
    geometry = [fields[rank + 1 + start + d] for start in (0, INLINE_RANK) for d in range(tensor.ndim)]
    number = library()[f"aoti_torch_dtype_{str(tensor.dtype).removeprefix('torch.')}"]()
    if geometry != [*tensor.shape, *tensor.stride()] or fields[dtype] & 0xFFFF != number:
        raise ValueError("a tensor's sizes, strides or dtype are not where they used to be")
    owned = _words(storage._cdata, _STORAGE_WORDS)
    # The data's address, then a unique_ptr: the same address and a deleter, in the C++ library's order.
    data = owned.index(storage.data_ptr())
    context = owned.index(storage.data_ptr(), data + 1, data + 3)
    deleter = 2 * data + 3 - context
    in_tensor = (
        fields.index(_keys(tensor)),
        fields.index(storage._cdata),
        rank,
        fields.index(int(tensor.storage_offset())),
    )
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA).raw_repr() & ~_keys(tensor)
    in_storage = data, deleter, context, owned.index(storage.nbytes())
    return Offsets(*in_tensor, dtype, *in_storage, _keys(tensor), _keys(inference), cuda)


def _holds_high_rank(offsets: Offsets, tensor: torch.Tensor) -> bool:
    """The word that should be the address of the sizes is followed only if the shim gives the same."""
    rank, address = _words(tensor._cdata, _TENSOR_WORDS)[offsets.rank : offsets.rank + 2]
    sizes = ctypes.c_uint64()
    library().aoti_torch_get_sizes(ctypes.c_void_p(id(tensor) + HANDLE_OFFSET), ctypes.byref(sizes))
    return address == sizes.value and _words(address, 2 * rank) == [*tensor.shape, *tensor.stride()]


def _prove() -> Offsets:
    """The offsets, if two different tensors agree on them and a negated view is told from a plain one."""
    for name in FUNCTIONS.values():
        getattr(library(), name)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")  # the default type may be a CUDA one

    with torch.inference_mode():
        inference = empty(1)
    with torch.inference_mode(False):
        first = empty(1237, dtype=torch.int8).as_strided((7, 9, 11), (101, 13, 1), 77)
        second = empty(3505, dtype=torch.float16).as_strided((7, 2, 9, 3, 6), (1, 8, 17, 0, 400), 91)
        high, negated = empty(*range(1, INLINE_RANK + 2)), empty(1, dtype=torch.complex64).conj().imag
    offsets = _search(first, inference)
    seen = _words(negated._cdata, _TENSOR_WORDS)[offsets.key_set]
    agreed = offsets == _search(second, inference) and seen == _keys(negated) != offsets.normal_keys
    if not (agreed and offsets.cuda_key and _holds_high_rank(offsets, high)):
        raise ValueError("a tensor's fields are not where halfcat expects them")
    torch.autograd.graph.increment_version((first,))
    return offsets


def probe() -> Offsets:
    """No torch mode may be active."""
    with KernelsUnavailable.instead_of_errors(f"torch {torch.__version__} failed halfcat's probe"):
        if MODE_TESTS_FAILURE:
            raise MODE_TESTS_FAILURE
        return _prove()
