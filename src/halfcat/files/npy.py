"""The header of a .npy file, which NumPy parses and writes."""

import io
import os
import re
import warnings
from functools import lru_cache
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy_format

from halfcat.core.shapes import Shape
from halfcat.files.elements import Element, element_named, element_of
from halfcat.files.stored import Contents, File, Stored

SUFFIX = ".npy"
#: The name of the file's one array.
KEY = ""

#: By version, the bytes that hold the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}
#: Above the longest header that NumPy accepts.
_LONGEST_HEADER = 1 << 16
#: What ``np.save`` writes for float8_e5m2, and ``np.load`` cannot read.
_E5M2 = re.compile(r"""(?<='descr': )'[<>|]f1'""")


@lru_cache(maxsize=64)
def _parse(header: str) -> tuple[Shape, Element, bool]:
    """Shards mostly share one header, and parsing it costs more than copying a small shard."""
    # Version 3.0 is 2.0 in UTF-8, and has no public reader. Escapes mean the same in field names.
    header, is_e5m2 = _E5M2.subn("'|V1'", header)
    escaped = header.encode("latin1", "backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about files from Python 2
        shape, fortran, dtype = npy_format.read_array_header_2_0(
            io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        )
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which halfcat never loads")
    np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, (0,) * len(shape))  # refuses impossible shapes
    if dtype.shape:
        raise ValueError(f"its dtype {dtype} has a shape of its own")
    return shape, element_named("float8_e5m2") if is_e5m2 else element_of(dtype), fortran


def _read_header(descriptor: int) -> tuple[int, Shape, Element, bool]:
    start = os.pread(descriptor, npy_format.MAGIC_LEN + 4, 0)
    version = npy_format.read_magic(io.BytesIO(start))
    if version not in _VERSIONS:
        raise ValueError(f"there is no format version {version}")
    width, encoding = _VERSIONS[version]
    offset = npy_format.MAGIC_LEN + width
    length = int.from_bytes(start[npy_format.MAGIC_LEN : offset], "little")
    header = os.pread(descriptor, min(length, _LONGEST_HEADER), offset)
    if len(header) < length:
        raise ValueError("its header is truncated or too long")
    return offset + length, *_parse(header.decode(encoding))


def read(file: File, size: int) -> Contents:
    try:
        array = Stored(file, *file.use(os.O_RDONLY, _read_header))
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise ValueError(f"{file.name} cannot be read as a .npy file: {error}") from None
    if (needed := array.offset + array.nbytes) != size:
        fault = "is truncated" if size < needed else "has more data after its array, perhaps a second array"
        raise ValueError(f"{file.name} {fault}: it has {size} bytes, and its header describes {needed}")
    if array.fortran and not array.has_order:
        array = array._replace(fortran=False)
    return Contents({KEY: array}, {})


class _Fields(list):
    """Prints field names in ASCII, so that version 1.0 holds any of them."""

    def __repr__(self) -> str:
        return ascii(list(self))


def lay_out(file: File, contents: Contents) -> tuple[bytes, dict[str, int]]:
    array, header = contents.arrays[KEY], io.BytesIO()
    descr = npy_format.dtype_to_descr(array.element.storage)
    fields = _Fields(descr) if isinstance(descr, list) else descr
    npy_format.write_array_header_1_0(
        header, {"descr": fields, "fortran_order": array.fortran, "shape": array.shape}
    )
    return header.getvalue(), {KEY: header.tell()}
