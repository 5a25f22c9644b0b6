"""Compiled: reads and makes torch CPU tensors."""

from typing import Any, NamedTuple

from halfcat.backends.dtypes import NUMBERS, DtypeTable
from halfcat.backends.natives import Natives
from halfcat.backends.torch.offsets import HANDLE_OFFSET, INLINE_RANK, Offsets
from halfcat.core.modes import CUT, DETACHED
from halfcat.core.status import (
    FAILED,
    MODE_ACTIVE,
    OK,
    ON_DEVICE,
    REQUIRES_GRAD,
    UNSUPPORTED,
    UNSUPPORTED_DTYPE,
    UNSUPPORTED_OUT,
)
from halfcat.core.table import NUMBER_SHIFT, WIDTH_MASK, Table, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, words_at
from halfcat.jit.system import (
    PyTuple,
    as_object,
    call,
    call_with,
    call_with_nothing,
    decref,
    dict_item,
    extern,
    imax,
    is_true,
    new_word,
    prefetch,
    symbol,
    unbox,
)

CPU, NO_INDEX = 0, -1
CHANNELS_LAST = 1


def shim(name: str, result_bits: int = 32) -> Any:
    return extern(f"halfcat_torch_{name}", result_bits)


mutable_data = shim("mutable_data")
empty_strided, reinterpret, delete = shim("empty_strided"), shim("reinterpret"), shim("delete")
grad_enabled, requires_grad, wrap = shim("grad_enabled", 8), shim("requires_grad", 8), shim("wrap", 64)
take, deleter = extern("halfcat_take"), symbol("halfcat_give")
the_dtypes = symbol("halfcat_torch_dtypes", DtypeTable)
tensor_type, parameter_type = symbol("halfcat_torch_Tensor"), symbol("halfcat_torch_Parameter")
mode_tests, in_inference_mode = symbol("halfcat_torch_mode_tests", PyTuple), symbol("halfcat_torch_inference")
forward_ad, forward_level = symbol("halfcat_torch_forward_ad"), symbol("halfcat_torch_forward_level")
increment_version = symbol("halfcat_torch_increment_version")


@compiled
def ask(question: int) -> int:
    """1 or 0 as a function of no arguments answers, or -1 if it raised."""
    answer = call_with_nothing(question)
    if answer == 0:
        return -1
    truth = is_true(answer)
    decref(answer)
    return truth


@compiled
def blocked() -> int:
    tests = mode_tests()
    for i in range(tests.size):
        active = ask(tests.items[i])
        if active:
            return FAILED if active < 0 else MODE_ACTIVE
    return MODE_ACTIVE if unbox(dict_item(forward_ad(), forward_level())) >= 0 else OK


@compiled
def is_channels_last(view: View) -> bool:
    """torch's test of rank 4 and 5: strides that rise from channels, through space reversed, to batch."""
    sizes, strides, floor = view.sizes, view.strides, 0
    for k in range(view.rank):
        d = 1 if k == 0 else 0 if k == view.rank - 1 else view.rank - k
        if sizes[d] == 0 or strides[d] < floor or strides[1] == 0 or (d == 0 and floor == strides[1]):
            return False
        floor = strides[d] * sizes[d]
    return True


@compiled
def arrange(table: Table, stack: int, order: Any) -> None:
    """Channels-last if all inputs are. A stack is a cat that is then viewed, unless on a new last axis."""
    axis, rank, k = table.axis, table.rank - stack, 0
    channels_last = table.order & CHANNELS_LAST and axis < rank
    order[table.rank - 1] = axis
    for position in range(rank):
        d = position
        if channels_last and position:
            d = 1 if position == rank - 1 else position + 1
        if stack and d == axis:
            order[k] = axis
            k += 1
        order[k] = d + (stack & (d >= axis))
        k += 1


@compiled
def finish(written: int, flags: int) -> int:
    if written == 0:
        return 0
    answer = call_with(increment_version(), written)
    decref(answer)
    return 1 if answer == 0 else 0


@compiled
def as_python(handle: int) -> int:
    """Trade a handle from the shim for a Python tensor."""
    tensor = wrap(handle)
    delete(handle)
    return tensor


class TensorAccess(NamedTuple):
    """Compiled functions on the address of a TensorImpl, none of which needs the GIL."""

    #: ``(impl, view, mode)``: a status, having filled in the view. It does not look at gradients.
    read: Any
    #: ``(dtype_code, rank, sizes, strides, pooled_bytes)``: the shim's handle of a new tensor, or 0.
    allocate: Any
    #: ``(near, far)``: prefetches the storage of one and the fields of the other. Either may be 0.
    prefetch_impls: Any
    #: As in ``Natives``. It does not look at gradients, and takes 0 for an object that is no tensor.
    peek_impl: Any


def tensor_access(offsets: Offsets) -> TensorAccess:
    key_set, storage_at, rank_at, offset_at, dtype_at = offsets[:5]
    data_at, deleter_at, context_at, nbytes_at = offsets[5:9]
    normal_keys, inference_keys, cuda_key = offsets.normal_keys, offsets.inference_keys, offsets.cuda_key

    @compiled
    def read(address: int, view: View, mode: int) -> int:
        impl, handle = words_at(address), new_word()
        keys, handle[0] = impl[key_set], address
        if keys != normal_keys and keys != inference_keys:
            return ON_DEVICE if keys & cuda_key else UNSUPPORTED
        number, rank, storage = impl[dtype_at] & 0xFFFF, impl[rank_at], words_at(impl[storage_at])
        # Asking for the address to write to gives a lazy clone memory of its own.
        if number >= NUMBERS or impl[storage_at] == 0 or (mode & CUT and mutable_data(handle, new_word())):
            return UNSUPPORTED
        sizes = words_at(address_of(impl) + 8 * (rank_at + 1) if rank <= INLINE_RANK else impl[rank_at + 1])
        dtype_code = the_dtypes().by_number[number]
        strides = words_at(address_of(sizes) + 8 * imax(rank, INLINE_RANK))
        view.dtype_code, view.unit = dtype_code, dtype_code & WIDTH_MASK
        view.address = storage[data_at] + impl[offset_at] * view.unit
        view.rank, view.sizes, view.strides = rank, sizes, strides
        view.order = CHANNELS_LAST if 4 <= rank <= 5 and is_channels_last(view) else 0
        last, empty, repeats = impl[offset_at], False, False
        for d in range(rank):
            last += (sizes[d] - 1) * strides[d]
            empty |= sizes[d] == 0
            repeats |= (sizes[d] > 1) & (strides[d] == 0)
        if not empty and (
            (last + 1) * view.unit > storage[nbytes_at] or storage[data_at] == 0
        ):  # freed under it
            return UNSUPPORTED
        if mode & CUT and repeats:
            return UNSUPPORTED_OUT
        return OK if dtype_code else UNSUPPORTED_DTYPE

    @compiled
    def peek_impl(address: int, model: int, mode: int) -> tuple[int, int, Any, Any]:
        impl, known = words_at(address), words_at(model)
        if address and impl[key_set] == known[key_set] and impl[rank_at] == known[rank_at] <= INLINE_RANK:
            storage, number = words_at(impl[storage_at]), known[dtype_at] & 0xFFFF
            if impl[dtype_at] & 0xFFFF == number and impl[storage_at] and storage[data_at]:
                skipped = impl[offset_at] * (the_dtypes().by_number[number] & WIDTH_MASK)
                sizes, strides = address + 8 * (rank_at + 1), address + 8 * (rank_at + 1 + INLINE_RANK)
                room = storage[nbytes_at] - skipped
                return storage[data_at] + skipped, room, words_at(sizes), words_at(strides)
        return 0, 0, words_at(0), words_at(0)

    @compiled
    def give_block(impl: int, block: int, nbytes: int) -> None:
        """Give a tensor that nobody has seen a block of the pool for its memory."""
        storage = words_at(words_at(impl)[storage_at])
        if storage[context_at]:
            call(storage[deleter_at], storage[context_at])
        storage[data_at], storage[context_at], storage[deleter_at] = block, block, deleter()
        storage[nbytes_at] = nbytes

    @compiled
    def allocate(dtype_code: int, rank: int, sizes: Any, strides: Any, pooled_bytes: int) -> int:
        made, shell, dtype = new_word(), new_word(), dtype_code >> NUMBER_SHIFT
        if pooled_bytes:
            # An ordinary empty storage is given our block, and then a tensor of the right shape.
            made[0] = 0
            if empty_strided(1, made, made, dtype, CPU, NO_INDEX, shell):
                return 0
            block = take(pooled_bytes)
            if block:
                give_block(words_at(shell[0])[0], block, pooled_bytes)
            failed = block == 0 or reinterpret(shell[0], rank, sizes, strides, 0, made) != 0
            delete(shell[0])
        else:
            failed = empty_strided(rank, sizes, strides, dtype, CPU, NO_INDEX, made) != 0
        return 0 if failed else made[0]

    @compiled
    def prefetch_impls(near: int, far: int) -> None:
        if far:
            for line in range(4):
                prefetch(far + 64 * line)
        if near:
            prefetch(words_at(near)[storage_at] + 16)
            prefetch(words_at(near)[storage_at] + 64)

    return TensorAccess(read, allocate, prefetch_impls, peek_impl)


@compiled
def impl_of(tensor: int) -> int:
    """The TensorImpl of a Python object, or 0 unless that is a Tensor or a Parameter."""
    kind = as_object(tensor).type
    return words_at(tensor + HANDLE_OFFSET)[0] if kind == tensor_type() or kind == parameter_type() else 0


@compiled
def is_recorded(impl: int, mode: int) -> bool:
    return not mode & DETACHED and requires_grad(impl) != 0 and grad_enabled() != 0


def natives(*found: int) -> Natives:
    offsets = Offsets(*found)
    read, allocate, prefetch_impls, peek_impl = tensor_access(offsets)
    key_set, normal_keys, inference_keys = offsets.key_set, offsets.normal_keys, offsets.inference_keys

    @compiled
    def describe(tensor: int, view: View, mode: int) -> int:
        impl = impl_of(tensor)
        if impl == 0:
            return UNSUPPORTED
        is_inference = words_at(impl)[key_set] == inference_keys
        if is_inference or words_at(impl)[key_set] == normal_keys:
            if is_recorded(impl, mode):
                return REQUIRES_GRAD
            if mode & CUT and is_inference and ask(in_inference_mode()) != 1:
                return UNSUPPORTED_OUT
        return read(impl, view, mode)

    @compiled
    def peek(tensor: int, model: int, mode: int) -> tuple[int, int, Any, Any]:
        impl = impl_of(tensor)
        address, room, sizes, strides = peek_impl(impl, words_at(model + HANDLE_OFFSET)[0], mode)
        return 0 if address == 0 or is_recorded(impl, mode) else address, room, sizes, strides

    @compiled
    def create(dtype_code: int, rank: int, sizes: Any, strides: Any, pooled_bytes: int) -> int:
        handle = allocate(dtype_code, rank, sizes, strides, pooled_bytes)
        return as_python(handle) if handle else 0

    @compiled
    def prefetch_metadata(near: int, far: int) -> None:
        prefetch_impls(impl_of(near), impl_of(far))

    return Natives("torch", blocked, describe, arrange, create, finish, prefetch_metadata, peek)
