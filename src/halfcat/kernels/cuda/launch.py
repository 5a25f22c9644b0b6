"""Sends an encoded table to a device and starts its kernel, without waiting for the device."""

# mypy: disable-error-code="import-untyped"

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from halfcat.kernels.cuda import kernels
from halfcat.kernels.cuda.encoding import INTERLEAVE, KERNELS, LANE_BITS, LAUNCH_BYTES, Launch

WARP = 32
#: The words that one launch of ``write_words`` carries. More slow every small call; fewer, a large capture.
CARRIED_WORDS = 64

_TABLE_ARGUMENTS = ("*i64", "i32", "i32")
#: The types of each kernel's arguments before its constants.
_SIGNATURES = {
    "copy_boxes": _TABLE_ARGUMENTS,
    "interleave": _TABLE_ARGUMENTS,
    "write_words": ("*i64", "i32", ("i64",) * CARRIED_WORDS),
}


def compile_kernel(name: str, constants: tuple[int, ...], capability: int) -> CompiledKernel:
    """Compile for a compute capability such as 90, which takes no GPU. Triton keeps the result on disk.

    Triton's own launcher would compile again whenever an integer became 1 or a multiple of 16.
    """
    kernel, types = getattr(kernels, name), _SIGNATURES[name]
    signature = dict(zip(kernel.arg_names, (*types, *["constexpr"] * len(constants)), strict=True))
    source = ASTSource(kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants, strict=True)))
    return triton.compile(
        source, GPUTarget("cuda", capability, WARP), {"num_warps": (1 << LANE_BITS) // WARP}
    )


class Launcher(ABC):
    """Runs tables on one device, which must be the current one. The host supplies the memory."""

    def __init__(self, capability: int) -> None:
        # A compiled kernel belongs to the device that it is first started on.
        self._compiled = cache(lambda name, constants: compile_kernel(name, constants, capability))
        self._has_written_words = False

    @abstractmethod
    def empty(self, count: int) -> Any:
        """An int64 tensor on the device, whose memory is reused only in the order of the current stream."""

    @abstractmethod
    def upload(self, words: memoryview) -> Any:
        """Such a tensor, with a copy of ``words`` to it queued on the current stream."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded into a CUDA graph."""

    def start(self, name: str, programs: int, arguments: tuple[Any, ...], constants: tuple[int, ...]) -> None:
        """Queue a kernel on the current stream."""
        self._compiled(name, constants)[programs, 1, 1](*arguments, *constants)

    def _send(self, words: memoryview) -> Any:
        """The words on the device.

        A graph would replay an upload from host memory that has since been reused, but it keeps its own
        copy of a kernel's arguments. Those are also the shorter way for a small table. The first call starts
        ``write_words`` in any case, since a driver may refuse to load it during a later capture.
        """
        if len(words) > CARRIED_WORDS and not self.is_capturing():
            if not self._has_written_words:
                self._send(words[:CARRIED_WORDS])
            return self.upload(words)
        self._has_written_words = True
        padded = (*words, *(0,) * (-len(words) % CARRIED_WORDS))
        table = self.empty(len(padded))
        for first in range(0, len(padded), CARRIED_WORDS):
            self.start("write_words", 1, (table, first, padded[first : first + CARRIED_WORDS]), ())
        return table

    def carry_out(self, encoded: bytearray) -> None:
        launch = Launch.from_buffer(encoded)
        constants: tuple[int, ...] = (launch.width, launch.kind, launch.sources)
        if launch.kernel == INTERLEAVE:
            constants += (launch.cut, launch.columns, launch.whole_vector, launch.piece_vector)
        table = self._send(memoryview(encoded)[LAUNCH_BYTES:].cast("q"))
        self.start(KERNELS[launch.kernel], launch.programs, (table, launch.count, launch.rank), constants)
