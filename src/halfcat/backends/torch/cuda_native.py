"""Compiled: reads and makes the tensors of one CUDA device, and hands their tables to its launcher."""

from ctypes import c_int32
from typing import Any

from halfcat.backends.copier import Engine
from halfcat.backends.entries import copy_builtins, pad_builtins
from halfcat.backends.torch.native import as_python, empty_strided, natives, shim
from halfcat.backends.torch.offsets import HANDLE_OFFSET
from halfcat.core.build import kind_of
from halfcat.core.status import OK, ON_DEVICE, UNSUPPORTED, UNSUPPORTED_CAST
from halfcat.core.table import FLOAT64, NUMBER_SHIFT, WIDTH_MASK, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, primitive, words_at
from halfcat.jit.system import as_tuple, box, call_with, decref, extern, new_tuple, new_word, symbol
from halfcat.kernels.cpu.state import Job

get_device_index, const_data, new_index = shim("device_index"), shim("const_data"), on_stack(c_int32)
classify, encode = extern("halfcat_cuda_classify"), extern("halfcat_cuda_encode")
the_index, launch = symbol("halfcat_torch_chosen_index"), symbol("halfcat_torch_launch")
nothing = primitive(lambda *_: None)


@compiled
def prepare(job: Job) -> int:
    table, skip_jit = job.table, job.skip_jit
    job.skip_jit = job.bytes = job.flags[0] = 0
    if (
        table.dtype_code != table.whole.dtype_code
        and (table.kinds | 1 << kind_of(table.whole.dtype_code)) >> FLOAT64
    ):
        return UNSUPPORTED_CAST
    declined = not classify(table) and skip_jit != 0
    return ON_DEVICE if declined else OK


@compiled
def report(job: Job) -> int:
    """A tuple that holds the regime."""
    facts = new_tuple(1)
    if facts:
        as_tuple(facts).items[0] = box(job.table.regime)
    return facts


@compiled
def execute(job: Job) -> int:
    encoded = encode(job.table)
    answer = call_with(launch(), encoded) if encoded else 0
    decref(encoded)
    decref(answer)
    return 1 if answer == 0 else 0


def device_unit(cpu_offsets: list[int], offsets: list[int], device_type: int, padded: bool) -> list[Any]:
    """The builtins for the tensors that have the keys in ``offsets`` and the device index that is chosen."""
    on_any_device = natives(*offsets)
    describe_any = on_any_device.describe

    @compiled
    def describe(tensor: int, view: View, mode: int) -> int:
        status, handle, index = describe_any(tensor, view, mode), tensor + HANDLE_OFFSET, new_index()
        if status != OK:
            return UNSUPPORTED if status == ON_DEVICE else status
        # torch refuses the address of a CUDA graph's output that a later run has overwritten.
        if (
            const_data(handle, new_word())
            or get_device_index(handle, index)
            or index[0] != words_at(the_index())[0]
        ):
            return UNSUPPORTED
        return UNSUPPORTED if view.address & ((view.dtype_code & WIDTH_MASK) - 1) else OK

    @compiled
    def create(dtype_code: int, rank: int, sizes: Any, strides: Any, pooled_bytes: int) -> int:
        made, index = new_word(), words_at(the_index())[0]
        failed = empty_strided(rank, sizes, strides, dtype_code >> NUMBER_SHIFT, device_type, index, made)
        return 0 if failed else as_python(made[0])

    engine = Engine(prepare, execute, report, nothing, natives(*cpu_offsets).describe)
    builtins = pad_builtins if padded else copy_builtins
    return builtins(on_any_device._replace(peek=None, describe=describe, create=create), engine)
