"""The header of a .safetensors file. The safetensors library validates it, but does not give offsets."""

import json
from typing import Any

from safetensors import SafetensorError, safe_open

from halfcat.files.elements import FLOAT4_PAIR, element_named
from halfcat.files.stored import Contents, File, Stored

SUFFIX = ".safetensors"

_METADATA = "__metadata__"
_LENGTH_BYTES = _ALIGNMENT = 8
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


def read(file: File, size: int) -> Contents:
    with open(file.path, "rb") as stream:
        try:
            with safe_open(file.path, "numpy") as checked:
                metadata = checked.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{file.name} is truncated or is not a .safetensors file: {error}") from None
        header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
        start = stream.tell()
    header.pop(_METADATA, None)
    arrays = {}
    for key, entry in header.items():
        code, shape = entry["dtype"], entry["shape"]
        if code not in _NAMES or (code == "F4" and shape[-1] % 2):
            raise ValueError(f"{key!r} in {file.name} has dtype {code}, whose rows halfcat cannot address")
        if code == "F4":
            shape[-1] //= 2
        arrays[key] = Stored(
            file, start + entry["data_offsets"][0], tuple(shape), element_named(_NAMES[code])
        )
    return Contents(arrays, metadata)


def lay_out(contents: Contents) -> tuple[bytes, dict[str, int]]:
    """Wider elements come first, as the library writes them, so that every tensor is aligned."""
    arrays, offsets, end = contents.arrays, {}, 0
    header: dict[str, Any] = {_METADATA: dict(sorted(contents.metadata.items()))} if contents.metadata else {}
    for key in sorted(arrays, key=lambda key: (-arrays[key].element.storage.itemsize, key)):
        code, shape = _CODES[arrays[key].element.name], list(arrays[key].shape)
        if code == "F4":
            shape[-1] *= 2
        offsets[key], end = end, end + arrays[key].nbytes
        header[key] = {"dtype": code, "shape": shape, "data_offsets": [offsets[key], end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return head, {key: len(head) + offset for key, offset in offsets.items()}
