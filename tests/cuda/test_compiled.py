"""Each kernel compiles for Ampere and Hopper, to wide and coalesced accesses. This takes no GPU."""

import re
from importlib.metadata import version

import pytest
from packaging.version import Version

from halfcat.core.table import BFLOAT16, FLOAT16, FLOAT32, OPAQUE, UINT8
from halfcat.kernels.cuda.launch import CARRIED_WORDS, compile_kernel

pytestmark = pytest.mark.parametrize("capability", [80, 90])
MOVED = 1 << OPAQUE
UNALIGNED_RUNS_ACROSS = pytest.mark.xfail(
    Version(version("triton")) >= Version("3.8"),
    reason="without aligned vectors to go by, this Triton spreads a warp along the last axis",
    strict=True,
)


def compiled(name, constants, capability):
    kernel = compile_kernel(name, constants, capability)
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert kernel.metadata.shared <= 48 * 1024
    return kernel


def access_bytes(kernel, instruction):
    """The widths of the masked accesses, which are those to the data. The table is read without masks."""
    found = re.findall(rf"@%p\d+ {instruction}\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    return {int(count or 1) * int(bits) // 8 for count, bits in found}


def fastest_axes(kernel, operation):
    """For each access to a tile of data, the first axis along which a warp's threads are spread."""
    text, axes = kernel.asm["ttgir"], []
    for name in re.findall(rf"tt\.{operation} .*: tensor<\d+x\d+(?:x\d+)?x!tt\.ptr<i\d+>, (#\w+)>", text):
        found = re.search(rf"^{name} = .*threadsPerWarp = \[(.*?)\].*order = \[(.*?)\]", text, re.MULTILINE)
        threads, order = ([int(number) for number in group.split(",")] for group in found.groups())
        axes.append(next(axis for axis in order if threads[axis] > 1))
    return axes


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_moves_have_every_access_up_to_16_bytes(width, capability):
    kernel = compiled("copy_boxes", (width, OPAQUE, MOVED), capability)
    widths = {size for size in (1, 2, 4, 8, 16) if size >= width}
    assert access_bytes(kernel, "ld") == access_bytes(kernel, "st") == widths
    squares = 0 if width == 16 else 2
    assert fastest_axes(kernel, "store") == [0] * len(widths) + [1] * squares
    assert fastest_axes(kernel, "load")[: len(widths)] == [0] * len(widths)


@UNALIGNED_RUNS_ACROSS
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_squares_are_read_along_the_source(width, capability):
    assert fastest_axes(compiled("copy_boxes", (width, OPAQUE, MOVED), capability), "load")[-2:] == [0, 0]


@pytest.mark.parametrize(
    ("width", "target", "sources", "loads", "stores"),
    [
        (2, FLOAT16, 1 << FLOAT32, 16, 8),
        (2, BFLOAT16, 1 << UINT8 | 1 << FLOAT16, 16, 16),
        (4, FLOAT32, 1 << BFLOAT16, 8, 16),
    ],
)
def test_casts_have_16_bytes_on_their_wider_side(width, target, sources, loads, stores, capability):
    kernel = compiled("copy_boxes", (width, target, sources), capability)
    assert (max(access_bytes(kernel, "ld")), max(access_bytes(kernel, "st"))) == (loads, stores)
    assert ".ftz" not in kernel.asm["ptx"]  # which would flush subnormal numbers


@pytest.mark.parametrize("cut", [0, 1])
@pytest.mark.parametrize(
    ("columns", "whole", "piece"),
    [
        (2, 2, 8),
        (8, 8, 8),
        *(pytest.param(*sides, 1, marks=UNALIGNED_RUNS_ACROSS) for sides in ((4, 1), (32, 8))),
    ],
)
def test_interleaving_runs_along_each_sides_own_memory(cut, columns, whole, piece, capability):
    kernel = compiled("interleave", (2, OPAQUE, MOVED, cut, columns, whole, piece), capability)
    read, written = (whole, piece) if cut else (piece, whole)
    assert (access_bytes(kernel, "ld"), access_bytes(kernel, "st")) == ({2 * read}, {2 * written})
    assert fastest_axes(kernel, "store" if cut else "load") == [0]
    assert fastest_axes(kernel, "load" if cut else "store") == [1 if columns > whole else 0]


def test_interleaving_casts(capability):
    kernel = compiled("interleave", (2, FLOAT16, MOVED | 1 << UINT8 | 1 << FLOAT32, 0, 8, 8, 1), capability)
    assert (access_bytes(kernel, "ld"), access_bytes(kernel, "st")) == ({1, 2, 4}, {16})


def test_a_table_can_travel_as_64_bit_arguments(capability):
    ptx = compiled("write_words", (), capability).asm["ptx"]
    assert len(re.findall(r"\.param \.u64 write_words_param", ptx)) == CARRIED_WORDS
