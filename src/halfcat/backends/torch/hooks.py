"""Compiled: halfcat's kernels for torch's own operators, which run without Python or the GIL.

Each stands where the dispatcher keeps torch's unboxed CPU kernel and has that kernel's C++ signature: the
address of a new result if there is one, a functor, a key set, and the operator's arguments. It takes a call
that is plainly valid, and otherwise calls torch's kernel, whose exceptions unwind through it. So it owns
nothing at that time. A tensor argument is a *handle*: the address of the address of a TensorImpl.
"""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_int32, c_int64, sizeof
from typing import Any

from halfcat.backends.copier import CPU_ENGINE, new_request, new_table, table_copier, the_settings
from halfcat.backends.natives import Natives
from halfcat.backends.torch.hook_state import LOADING, OPERATORS, Hooks
from halfcat.backends.torch.native import arrange, delete, shim, tensor_access, the_dtypes
from halfcat.backends.torch.offsets import Offsets
from halfcat.core.build import kind_of, new_axes, new_view
from halfcat.core.modes import CAT, CUT
from halfcat.core.status import KERNEL, OK, UNSUPPORTED, UNSUPPORTED_DTYPE
from halfcat.core.table import FLOAT16, FLOAT32, FLOAT64, MAX_RANK, NUMBER_SHIFT, WIDTH_MASK, View, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import call, compare_and_swap, extern, free, memcpy, new_word, symbol
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.schedule import STREAM_BYTES
from halfcat.kernels.cpu.state import STREAMED_RUN, Job
from halfcat.kernels.observer import begin, call_python, end, new_visit, the_observer
from halfcat.runtime.pool import pooled_bytes
from halfcat.runtime.posix import start_thread

#: A call on fewer bytes goes straight on to torch.
LEAST_BYTES = 4096
#: From this length torch copies runs with whole vectors. Trades its cost a run against halfcat's set-up.
LONG_RUN_BYTES = 64
#: A mode: the pieces are Views, and not tensors.
DESCRIBED = 1 << 20
#: torch's number for bool. Its copies turn every nonzero byte into 1, and halfcat's would keep the byte.
BOOL = 11
#: The arguments of each kernel, with the address of its result.
ARGUMENTS = 5
UNBOXED = 0


class TensorList(Structure):
    """``c10::IListRef<at::Tensor>``. With the tag UNBOXED, it is an array of TensorImpl addresses."""

    _fields_ = (("items", POINTER(c_int64)), *words("size"), ("tag", c_int32))


as_list, new_list, new_arguments = pointer_to(TensorList), on_stack(TensorList), on_stack(c_int64, ARGUMENTS)
the_hooks, undefined_tensor = symbol("halfcat_torch_hooks", Hooks), symbol("halfcat_torch_undefined")
is_profiling_memory = shim("is_profiling_memory", 8)
run_tasks_nogil = extern("halfcat_run_tasks_nogil")
nothing = primitive(lambda *_: None)
VIEW_BYTES = sizeof(View)


@compiled
def execute(job: Job) -> int:
    return run_tasks_nogil(the_kernels().copy_tile, job, job.tiles, job.threads)


@compiled
def unprofiled_pooled_bytes(nbytes: int) -> int:
    """torch's memory profiler sees only what torch's allocator gives."""
    return nbytes if pooled_bytes(nbytes) and not is_profiling_memory() else 0


@compiled
def load_kernel(key: int) -> bool:
    """Whether a missing copy kernel is loaded now. Unless calls are to wait, a new thread loads it."""
    hooks, settings = the_hooks(), the_settings()
    if hooks.load_now and (settings.wait or not settings.delegate):
        return call_python(hooks.load_now, key, 0) == OK
    thread = hooks.load_in_thread
    if thread and compare_and_swap(hooks.wanted, 0, key) and start_thread(thread, key) == -1:
        hooks.wanted[0] = LOADING
    return False


@compiled
def may_overlap_itself(view: View) -> bool:
    """False if each axis steps over all that the axes with shorter steps reach."""
    sizes, strides = view.sizes, view.strides
    for d in range(view.rank):
        reach = 0
        for inner in range(view.rank):
            reach += (sizes[inner] - 1) * strides[inner] * (inner != d and strides[inner] <= strides[d])
        if sizes[d] > 1 and strides[d] <= reach:
            return True
    return False


@compiled
def broadcast(view: View, target: View, strides: Any) -> bool:
    """Give ``view`` the target's shape, if it broadcasts to it. ``strides`` is room for its new strides."""
    added = target.rank - view.rank
    if added < 0 or target.rank > MAX_RANK:
        return False
    for d in range(target.rank):
        size = view.sizes[d - added] if d >= added else 1
        if size != 1 and size != target.sizes[d]:
            return False
        strides[d] = view.strides[d - added] if size != 1 else 0
    view.rank, view.sizes, view.strides = target.rank, address_of(target.sizes), address_of(strides)
    return True


@compiled
def outermost_axis(view: View) -> int:
    """A table's axis is merged only with the axes inside it."""
    axis = 0
    for d in range(1, view.rank):
        if view.sizes[d] > 1 and (view.sizes[axis] == 1 or view.strides[d] > view.strides[axis]):
            axis = d
    return axis


@compiled
def contiguous_run(target: View, source: View) -> int:
    """How many elements lie next to each other in the target, and in the source unless they are one."""
    run, step, d = 1, -1, 0
    while d < target.rank:
        stride = source.strides[d]
        follows = stride <= 1 if step < 0 else stride == step * run
        if target.sizes[d] > 1 and target.strides[d] == run and follows:
            run, step, d = run * target.sizes[d], stride if step < 0 else step, 0
        else:
            d += 1
    return run


@compiled
def is_torch_as_fast(target: View, source: View, nbytes: int) -> bool:
    """torch copies long runs at the speed of the cache, and casts some as fast. It never streams them."""
    kinds = 1 << kind_of(target.dtype_code) | 1 << kind_of(source.dtype_code)
    run_bytes = contiguous_run(target, source) * target.unit
    if not the_settings().delegate or (nbytes >= STREAM_BYTES and run_bytes >= STREAMED_RUN):
        return False
    if kinds == 1 << FLOAT16 | 1 << FLOAT32:  # FBGEMM's loop, which is for dense tensors only
        return run_bytes == nbytes
    is_cheap = target.dtype_code == source.dtype_code or kinds == 1 << FLOAT32 | 1 << FLOAT64
    return is_cheap and run_bytes >= LONG_RUN_BYTES


def _hook(number: int, bytes_of: Any, attempt: Any) -> Any:
    """``attempt(result, arguments)`` returns what the kernel does, or 0 to leave the call to torch."""
    operator = OPERATORS[number]
    kind, functor_at = operator.kind, int(operator.allocates)

    def kernel(a: int, b: int, c: int, d: int, e: int) -> int:
        hooks, given, visit = the_hooks(), new_arguments(), address_of(new_visit())
        given[0], given[1], given[2], given[3], given[4] = a, b, c, d, e
        arguments, observed = words_at(address_of(given) + 8 * (functor_at + 2)), the_observer().enter
        known = given[functor_at] == hooks.functors[number]  # proves the calling convention
        nbytes = bytes_of(arguments, observed) if known else 0
        allowed = (
            begin(visit, kind, nbytes) and known and (nbytes >= LEAST_BYTES or not the_settings().delegate)
        )
        result = attempt(a, arguments) if allowed else 0
        taken = 1 if result else 0
        if not taken:
            result = call(hooks.originals[number], a, b, c, d, e)
        end(visit, taken)
        return result

    return compiled(kernel, operator.hook)


def hooks_unit(found: Sequence[int]) -> list[Any]:
    offsets = Offsets(*found)
    read, allocate, prefetch_impls, peek = tensor_access(offsets)
    numel_at, dtype_at = offsets.dtype - 1, offsets.dtype

    @compiled
    def describe(impl: int, view: View, mode: int) -> int:
        if mode & DESCRIBED:
            memcpy(view, impl, VIEW_BYTES)
            return OK
        status = read(impl, view, mode)
        if status != OK or view.dtype_code >> NUMBER_SHIFT == BOOL:
            return status if status else UNSUPPORTED_DTYPE
        return UNSUPPORTED if mode & CUT and may_overlap_itself(view) else OK

    @compiled
    def create(dtype_code: int, rank: int, sizes: Any, strides: Any, pooled: int) -> int:
        """The TensorImpl is moved out of the shim's handle."""
        handle = allocate(dtype_code, rank, sizes, strides, pooled)
        if handle == 0:
            return 0
        impl, words_at(handle)[0] = words_at(handle)[0], undefined_tensor()
        delete(handle)
        return impl

    natives = Natives("torch", nothing, describe, arrange, create, nothing, prefetch_impls, peek)
    engine = CPU_ENGINE._replace(execute=execute, report=nothing, pooled_bytes=unprofiled_pooled_bytes)
    carry_out, _ = table_copier(natives, engine)

    @compiled
    def join(pieces: TensorList, dim: int, mode: int, whole: int) -> int:
        """The TensorImpl of the whole, which is a new one if ``whole`` is 0; or 0 if nothing was done."""
        table, request, status = new_table(), new_request(), KERNEL
        request.mode, request.dim, request.whole = mode, dim, whole
        request.dtype = request.fill = request.extents = request.result = 0
        while pieces.tag == UNBOXED and status >= KERNEL:
            table.pieces = 0
            status = carry_out(table, pieces, request)
            free(table.pieces)
            if status >= KERNEL and not load_kernel(status):
                break
        return request.result

    @compiled
    def nbytes_of(impl: int) -> int:
        fields = words_at(impl)
        return fields[numel_at] * (the_dtypes().by_number[fields[dtype_at] & 0xFF] & WIDTH_MASK)

    @compiled
    def bytes_of_join(arguments: Any, exact: int) -> int:
        tensors, nbytes = as_list(arguments[0]), 0
        for i in range(tensors.size if tensors.tag == UNBOXED else 0):
            nbytes += nbytes_of(tensors.items[i])
            if nbytes >= LEAST_BYTES and not exact:
                break
        return nbytes

    @compiled
    def bytes_of_copy(arguments: Any, exact: int) -> int:
        return nbytes_of(words_at(arguments[0])[0])

    @compiled
    def cat(result: int, arguments: Any) -> int:
        """``(tensors, dim)``"""
        impl = join(as_list(arguments[0]), arguments[1], CAT, 0)
        if impl:
            words_at(result)[0] = impl
        return result if impl else 0

    @compiled
    def cat_out(result: int, arguments: Any) -> int:
        """``(tensors, dim, out)``"""
        out = arguments[2]
        return out if join(as_list(arguments[0]), arguments[1], CAT, words_at(out)[0]) else 0

    @compiled
    def copy(result: int, arguments: Any) -> int:
        """``(target, source, non_blocking)``: a join of one piece."""
        target, source, pieces, item = new_view(), new_view(), new_list(), new_word()
        impl = words_at(arguments[0])[0]
        if describe(impl, target, 0) or describe(words_at(arguments[1])[0], source, 0):
            return 0
        if not broadcast(source, target, new_axes()) or is_torch_as_fast(target, source, nbytes_of(impl)):
            return 0
        item[0], pieces.items, pieces.size, pieces.tag = address_of(source), address_of(item), 1, UNBOXED
        return arguments[0] if join(pieces, outermost_axis(target), CAT | DESCRIBED, impl) else 0

    attempts = {
        "cat": (bytes_of_join, cat),
        "cat_out": (bytes_of_join, cat_out),
        "copy": (bytes_of_copy, copy),
    }
    return [_hook(number, *attempts[operator.hook]) for number, operator in enumerate(OPERATORS)]
