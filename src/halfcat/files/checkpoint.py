"""The header of a .safetensors file.

The safetensors library is not used: it gives no offsets, and maps the whole file to read the header,
which fails for a file larger than the limit on address space. These are the checks that it makes.
"""

import json
import math
from functools import lru_cache
from operator import itemgetter
from typing import Any

from halfcat.core.shapes import Shape
from halfcat.files.elements import FLOAT4_PAIR, Element, element_named
from halfcat.files.stored import Contents, File, Stored

SUFFIX = ".safetensors"

_METADATA = "__metadata__"
_LENGTH_BYTES = _ALIGNMENT = 8
#: The library refuses a header of more bytes than this.
_LONGEST_HEADER = 100_000_000
_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": FLOAT4_PAIR,
}
_CODES = {name: code for code, name in _NAMES.items()}


@lru_cache(maxsize=4096, typed=True)
def _tensor_type(code: str, *sizes: int) -> tuple[Shape, Element, int]:
    """A tensor's shape, element and bytes. The tensors of a checkpoint have few different types."""
    if not all(type(size) is int and size >= 0 for size in sizes) or math.prod(filter(None, sizes)) >> 63:
        raise ValueError(f"has the impossible shape {list(sizes)}")
    if code not in _NAMES or (code == "F4" and (not sizes or sizes[-1] % 2)):
        raise ValueError(f"has dtype {code}, whose rows halfcat cannot address")
    shape, element = (*sizes[:-1], sizes[-1] // 2) if code == "F4" else sizes, element_named(_NAMES[code])
    return shape, element, math.prod(shape) * element.storage.itemsize


def _contents(file: File, header: dict[str, Any], start: int, size: int) -> Contents:
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise ValueError("its metadata is not a mapping of strings")
    arrays, end = {}, 0
    try:
        places = [(entry["data_offsets"], key, entry) for key, entry in header.items()]
        for offsets, key, entry in sorted(places, key=itemgetter(0)):
            if type(entry["shape"]) is not list:
                raise TypeError
            try:
                shape, element, nbytes = _tensor_type(entry["dtype"], *entry["shape"])
            except ValueError as error:
                raise ValueError(f"{key!r} {error}") from None
            if offsets != [end, end + nbytes]:
                raise ValueError(f"{key!r} has the offsets {offsets}, but needs {[end, end + nbytes]}")
            arrays[key] = Stored(file, start + end, shape, element)
            end += nbytes
    except (KeyError, TypeError):
        raise ValueError("a tensor lacks a valid dtype, shape or data_offsets") from None
    if start + end != size:
        raise ValueError(f"it has {size} bytes, and its header describes {start + end}")
    return Contents({key: arrays[key] for key in header}, metadata)


def read(file: File, size: int) -> Contents:
    try:
        with open(file.path, "rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if length > min(_LONGEST_HEADER, size - _LENGTH_BYTES):
                raise ValueError("its header is truncated or too long")
            header = json.loads(stream.read(length).decode())
        if not isinstance(header, dict):
            raise ValueError("its header is not a JSON object")
        return _contents(file, header, _LENGTH_BYTES + length, size)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is truncated or is not a .safetensors file: {error}") from None


def lay_out(file: File, contents: Contents) -> tuple[bytes, dict[str, int]]:
    """Wider elements come first, as the library writes them, so that every tensor is aligned."""
    arrays, offsets, end = contents.arrays, {}, 0
    header: dict[str, Any] = {_METADATA: dict(sorted(contents.metadata.items()))} if contents.metadata else {}
    for key in sorted(arrays, key=lambda key: (-arrays[key].element.storage.itemsize, key)):
        array = arrays[key]
        code, shape = _CODES[array.element.name], array.shape
        if code == "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        offsets[key], end = end, end + array.nbytes
        header[key] = {"dtype": code, "shape": shape, "data_offsets": (offsets[key], end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, check_circular=False).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(
            f"the header of {file.name}, with its keys and metadata, would have {len(text):,} bytes, "
            f"and safetensors loads no more than {_LONGEST_HEADER:,}"
        )
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return head, {key: len(head) + offset for key, offset in offsets.items()}
