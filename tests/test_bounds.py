"""The kernels use raw addresses. Here a stray access kills the process, and sizes pass 32 bits."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from support import CASTABLE, NumPy, assert_same, draw_layout, draw_shape, laid_out

import halfcat as hc
from halfcat import pad_stack

pytestmark = pytest.mark.usefixtures("kernels_only")
protect = ctypes.CDLL(None).mprotect
protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(rng, x):
    """A copy of ``x``, with its strides, whose first or last byte touches a page that nobody may use."""
    low, high = np.lib.array_utils.byte_bounds(x)
    room = -(-(high - low) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + room):
        assert protect(memory.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + rng.choice([0, room - (high - low)])
    ctypes.memmove(memory.ctypes.data + int(start), low, high - low)
    return np.ndarray(x.shape, x.dtype, memory, start + x.ctypes.data - low, x.strides)


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("seed", range(int(os.environ.get("HALFCAT_TEST_SEEDS", "8"))))
def test_no_access_outside_the_arrays(seed):
    rng = np.random.default_rng([7, seed])

    def draw(shape, dtype, layout=None):
        layout = layout or draw_layout(rng, NumPy, len(shape), writable=True)
        return fenced(rng, laid_out(rng, NumPy, shape, dtype, layout)[0])

    for _ in range(40):
        rank, count = int(rng.integers(1, 5)), int(rng.choice([1, 2, 3, 5, 17]))
        source = str(rng.choice([*CASTABLE, "int64"]))
        target = str(rng.choice(CASTABLE[1:])) if source in CASTABLE and rng.random() < 0.3 else source
        shape, layout = draw_shape(rng, rank, int(rng.choice([300, 50_000]))), draw_layout(rng, NumPy, rank)
        inputs = [draw(shape, source, layout) for _ in range(count)]
        dim = int(rng.choice([rank, rng.integers(rank)]))
        expected = np.stack(inputs, dim, dtype=target)

        whole = hc.stack(inputs, dim, out=draw(expected.shape, target))
        assert_same(whole.copy(), expected.copy())
        layout = draw_layout(rng, NumPy, rank, writable=True)
        pieces = hc.unstack(whole, dim, out=[draw(shape, target, layout) for _ in range(count)])
        assert_same(np.stack(pieces, dim).copy(), expected.copy())
        ragged = [fenced(rng, x[..., : rng.integers(1, shape[-1] + 1)]) for x in inputs] + inputs[:1]
        padded = pad_stack(ragged, side="left", out=draw((count + 1, *shape), target))
        assert_same(padded[0, ..., -1].copy(), ragged[0][..., -1].astype(target, order="C"))


def test_results_past_four_gigabytes(host):
    rows = 2**16 + 1
    wide = host.broadcast(host.array(np.arange(rows)[:, None] % 251, "uint8"), (rows, 2**16))
    result = hc.cat([wide, host.array(np.full((rows, 1), 255), "uint8")], 1)
    assert result.nbytes > 2**32
    assert result[:, -2].tolist() == wide[:, 0].tolist() and result[-1, -1] == 255
    assert hc.split(result.reshape(-1)[:: 2**16 + 1], [rows - 1, 1])[1].tolist() == [(rows - 1) % 251]


def test_large_results_are_streamed_right(host):
    """Past the size at which stores bypass the cache, through each kernel that streams."""
    rng = np.random.default_rng(8)
    x = host.array(rng.integers(0, 2048, (2051, 3331)))
    for inputs in ([x, x[:, 1:]], [x[:, :1024]] * 7, [x[:, ::2]] * 4):
        assert_same(hc.cat(inputs, 1), host.cat(inputs, 1))
    assert_same(hc.cat([x], dtype=host.dtype("float32")), host.cast(x, "float32"))
    woven = hc.stack([x, x + 1, x], -1)
    assert_same(woven, host.stack([x, x + 1, x], -1))
    assert_same(hc.unstack(woven, -1)[1], x + 1)
