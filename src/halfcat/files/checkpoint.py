"""The header of a .safetensors file.

The safetensors library is not used: it gives no offsets, and maps the whole file to read the header,
which fails for a file larger than the limit on address space. These are the checks that it makes.
"""

import json
import math
from functools import lru_cache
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
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, sort_keys=True).encode


@lru_cache(maxsize=4096, typed=True)
def _tensor_type(code: str, *sizes: int) -> tuple[Shape, Element, int]:
    """A tensor's shape, element and bytes. The tensors of a checkpoint have few different types."""
    if not all(type(size) is int and size >= 0 for size in sizes) or math.prod(filter(None, sizes)) >> 63:
        raise ValueError(f"the shape {list(sizes)} is impossible")
    if code not in _NAMES or (code == "F4" and (not sizes or sizes[-1] % 2)):
        raise ValueError(f"halfcat cannot address rows of dtype {code}")
    shape, element = (*sizes[:-1], sizes[-1] // 2) if code == "F4" else sizes, element_named(_NAMES[code])
    return shape, element, math.prod(shape) * element.storage.itemsize


def _parse(file: File, text: str, start: int, size: int) -> Contents:
    firsts, ends = [size - start], [0]

    def stored(entry: dict[str, Any]) -> Any:
        """Made during the parse, or thousands of live entries would set off the garbage collector."""
        if type(entry.get("data_offsets")) is not list or type(entry.get("shape")) is not list:
            return entry
        try:
            shape, element, nbytes = _tensor_type(entry.get("dtype"), *entry["shape"])
            first, end = entry["data_offsets"]
            if type(first) is not int or end != first + nbytes:
                raise ValueError(f"its offsets {[first, end]} do not span {nbytes} bytes")
        except (TypeError, ValueError) as error:
            return ValueError(error)
        firsts.append(first)
        ends.append(end)
        return Stored(file, start + first, shape, element)

    if not isinstance(arrays := json.loads(text, object_hook=stored), dict):
        raise ValueError("its header is not a JSON object")
    if (metadata := arrays.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a mapping of strings")
    for key, array in arrays.items():
        if type(array) is not Stored:
            reason = array if isinstance(array, ValueError) else "it needs a dtype, a shape and data_offsets"
            raise ValueError(f"{key!r} is not a tensor: {reason}")
    if start + max(ends) != size:
        raise ValueError(f"it has {size} bytes, and its header describes {start + max(ends)}")
    if sorted(firsts) != sorted(ends) or len(ends) != len(arrays) + 1:
        raise ValueError("its tensors overlap, leave gaps or share a key")
    return Contents(arrays, metadata)


def read(file: File, size: int) -> Contents:
    try:
        with open(file.path, "rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if length > min(_LONGEST_HEADER, size - _LENGTH_BYTES):
                raise ValueError("its header is truncated or too long")
            return _parse(file, stream.read(length).decode(), _LENGTH_BYTES + length, size)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is truncated or is not a .safetensors file: {error}") from None


@lru_cache(maxsize=4096)
def _entry_start(name: str, shape: Shape) -> str:
    code = _CODES[name]
    sizes = (*shape[:-1], shape[-1] * 2) if code == "F4" else shape
    return f'{{"dtype":"{code}","shape":{_encode(sizes)},"data_offsets":'


def lay_out(file: File, contents: Contents) -> tuple[bytes, dict[str, int]]:
    """Wider elements come first, as the library writes them, so that every tensor is aligned."""
    (arrays, metadata), offsets, end = contents, {}, 0
    entries = [f'"{_METADATA}":{_encode(metadata)}'] if metadata else []
    for key in sorted(sorted(arrays), key=lambda key: -arrays[key].element.storage.itemsize):
        array = arrays[key]
        offsets[key], end = end, end + array.nbytes
        entries.append(
            f"{_encode(key)}:{_entry_start(array.element.name, array.shape)}[{offsets[key]},{end}]}}"
        )
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(
            f"the header of {file.name}, with its keys and metadata, would have {len(text):,} bytes, "
            f"and safetensors loads no more than {_LONGEST_HEADER:,}"
        )
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return head, {key: len(head) + offset for key, offset in offsets.items()}
