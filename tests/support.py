"""Random arrays of any layout in either backend, and one comparison with the backend's own answer."""

import ctypes
import math
import mmap
import os
import subprocess
import sys
import textwrap

import ml_dtypes  # noqa: F401  (registers the dtype names)
import numpy as np
import torch

CASTABLE = ["uint8", "float16", "bfloat16", "float32"]
DTYPES = [*CASTABLE, "float16", "bool", "float8_e4m3fn", "int16", "int32", "int64", "float64", "complex128"]
#: HALFCAT_TEST_SEEDS makes the random tests longer. The slower ones take every eighth seed.
SEEDS = range(int(os.environ.get("HALFCAT_TEST_SEEDS", "8")))
FEW_SEEDS = SEEDS[::8]

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class NumPy:
    name, library = "numpy", np
    cat, stack, dtype, permute, broadcast = map(
        staticmethod, (np.concatenate, np.stack, np.dtype, np.transpose, np.broadcast_to)
    )
    steps = (1, 1, 1, 2, 3, 4, 5, -1, -2)

    @staticmethod
    def from_bytes(raw, dtype):
        return raw.view(dtype)

    @staticmethod
    def array(values, dtype="float16"):
        return np.array(values, dtype)

    @staticmethod
    def cast(x, dtype):
        return x.astype(dtype)


class Torch:
    name, library = "torch", torch
    cat, stack, permute, broadcast = map(
        staticmethod, (torch.cat, torch.stack, torch.permute, torch.broadcast_to)
    )
    steps = (1, 1, 1, 2, 3, 4, 5)

    @staticmethod
    def dtype(name):
        return getattr(torch, name)

    @staticmethod
    def from_bytes(raw, dtype):
        result = torch.empty(raw.size // np.dtype(dtype).itemsize, dtype=getattr(torch, dtype))
        ctypes.memmove(result.data_ptr(), np.ascontiguousarray(raw).ctypes, raw.size)
        return result

    @staticmethod
    def array(values, dtype="float16"):
        return torch.tensor(np.asarray(values)).to(getattr(torch, dtype))

    @staticmethod
    def cast(x, dtype):
        return x.to(getattr(torch, dtype))


BACKENDS = {"numpy": NumPy, "torch": Torch}


def as_numpy(x):
    """The same elements in a row-major NumPy array."""
    if not isinstance(x, torch.Tensor):
        return np.array(x, order="C")
    dtype = str(x.dtype).removeprefix("torch.")
    if not x.numel():
        return np.empty(x.shape, dtype)
    # The copy resolves conjugate and negated views.
    flat = torch.empty(x.numel(), dtype=x.dtype)
    flat.view(x.shape).copy_(x.detach())
    return flat.view(torch.uint8).numpy().view(dtype).reshape(x.shape)


def strides_of(x):
    """The strides that matter: those of axes longer than 1, of an array that has elements."""
    strides = x.stride() if isinstance(x, torch.Tensor) else x.strides
    return [stride for stride, size in zip(strides, x.shape, strict=True) if size > 1 and 0 not in x.shape]


def assert_same(got, expected, *, any_nan=False):
    """Same type, dtype, shape, memory order and bits. ``any_nan`` lets one NaN stand for another."""
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
    assert strides_of(got) == strides_of(expected)
    got, expected = as_numpy(got), as_numpy(expected)
    if any_nan:
        with np.errstate(invalid="ignore"):
            compared = ~(np.isnan(got) & np.isnan(expected))
        got, expected = got[compared], expected[compared]
    got, expected = got.reshape(-1).view(np.uint8), expected.reshape(-1).view(np.uint8)
    if not np.array_equal(got, expected):  # which takes a tenth of the time
        np.testing.assert_array_equal(got, expected)


def dense(rng, backend, shape, dtype="float16"):
    """Random bits, so every kind of value occurs."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = rng.integers(0, 1 << 32, -(-nbytes // 4), np.uint32).view(np.uint8)[:nbytes]
    raw = raw >> 7 if dtype == "bool" else raw
    return backend.from_bytes(raw, dtype).reshape(shape)


def draw_layout(rng, backend, rank, *, writable=False):
    """An order of the axes, and a step and a margin for each; a step of 0 is a broadcast."""
    order, steps, margins = np.arange(rank), np.ones(rank, int), np.zeros(rank, int)
    if rng.random() < 0.4:
        order = rng.permutation(rank)
    elif rank >= 4 and rng.random() < 0.4:
        order = np.array([0, *range(2, rank), 1])
    if rank and rng.random() < 0.4:
        for axis in rng.integers(0, rank, 2):
            steps[axis] = rng.choice(backend.steps + (() if writable else (0, 0)))
            margins[axis] = rng.integers(0, 3)
    return order, steps, margins


def laid_out(rng, backend, shape, dtype, layout):
    """Returns a view of the given layout, and the array that it is a view of."""
    order, steps, margins = layout
    padded = [
        max(size * abs(step), 1) + 2 * margin
        for size, step, margin in zip(shape, steps, margins, strict=True)
    ]
    base = dense(rng, backend, [padded[axis] for axis in order], dtype)
    view = backend.permute(base, tuple(np.argsort(order).tolist()))
    for axis, (size, step, margin) in enumerate(zip(shape, steps.tolist(), margins.tolist(), strict=True)):
        before = (slice(None),) * axis
        view = view[(*before, slice(margin, margin + (size * abs(step) if step else 1)))]
        view = view[(*before, slice(None, None, step or 1))]
    return backend.broadcast(view, tuple(shape)) if 0 in steps else view, base


def draw_cast(rng, source):
    """A dtype that a join may cast ``source`` to. Old releases of ml_dtypes refuse bfloat16 to float16."""
    return str(rng.choice([name for name in CASTABLE[1:] if np.can_cast(source, name, "same_kind")]))


def fenced(rng, x):
    """A copy of ``x``, with its strides, whose first or last byte touches a page that nobody may use."""
    if isinstance(x, torch.Tensor):
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        raw = fenced(rng, x.as_strided((span,), (1,)).view(torch.uint8).numpy())
        return torch.frombuffer(raw, dtype=x.dtype).as_strided(x.shape, x.stride())
    low, high = np.lib.array_utils.byte_bounds(x)
    room = -(-(high - low) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + room):
        assert _protect(memory.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + rng.choice([0, room - (high - low)])
    ctypes.memmove(memory.ctypes.data + int(start), low, high - low)
    return np.ndarray(x.shape, x.dtype, memory, start + x.ctypes.data - low, x.strides)


def draw_shape(rng, rank, elements):
    """Sizes whose product is at most about ``elements``, mixing very short axes with long ones."""
    shape = []
    for left in range(rank, 0, -1):
        room = max(elements // math.prod(shape), 1)
        short = left > 1 and rng.random() < 0.5
        shape.append(
            int(rng.choice([1, 2, 3, 4, 5, 8]) if short else rng.integers(1, room ** (1 / min(left, 2)) + 2))
        )
    return [shape[axis] for axis in rng.permutation(rank)]


def run_python(code, timeout=300, **environment):
    """Run code in a new interpreter, which must succeed, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
