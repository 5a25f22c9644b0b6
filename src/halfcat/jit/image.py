"""Machine code that is laid out to run at any address, and its mapping into this process.

LLVM's own linker would do this too, but loading it costs each process 0.05 s and 55 MB.
"""

import ctypes
import json
import mmap
import os
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

#: The start of an image, as the name of a symbol.
BASE = ""


class Image(NamedTuple):
    #: Where each C function starts.
    functions: dict[str, int]
    #: For each word that must hold an address: where it is, a symbol, and what to add to that.
    addresses: list[tuple[int, str, int]]
    #: Where the tables start that let C++ exceptions pass through the code, or 0 if there are none.
    frames: int
    content: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.content

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Image":
        fields, _, content = stored.partition(b"\n")
        return cls._make([*json.loads(fields), content])


@cache
def _system() -> ctypes.CDLL:
    """The C library, with the compiler's runtime."""
    return ctypes.CDLL("libgcc_s.so.1" if sys.platform == "linux" else None, use_errno=True)


def map_image(image: Image, address_of: Callable[[str], int]) -> dict[str, int]:
    """The addresses of the image's functions. Its memory is never writable again, and never unmapped."""
    size, word, system = len(image.content), ctypes.c_void_p, _system()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.write(image.content)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset, symbol, addend in image.addresses:
        struct.pack_into("Q", memory, offset, (base if symbol == BASE else address_of(symbol)) + addend)
    if system.mprotect(word(base), word(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(f"memory cannot be made executable: {os.strerror(ctypes.get_errno())}")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    if sys.platform == "darwin":
        system.sys_icache_invalidate(word(base), word(size))
    else:
        system["__clear_cache"](word(base), word(base + size))
        if image.frames:
            system["__register_frame"](word(base + image.frames))
    return {name: base + offset for name, offset in image.functions.items()}
