"""Recognises the weights and scales of a quantised checkpoint, which a cast must leave alone.

A rounded scale changes every value of its weight, and a float8 weight that is widened without being
multiplied by its scale is wrong. Nothing in the format marks either, so names and dtypes decide.
"""

import re
from collections.abc import Mapping

from halfcat.files.elements import Element

#: Last parts of keys that only quantisers use.
_SCALE = re.compile(
    r"(weight|input|output|activation|[qkv]|kv|prob)_(global_)?scales?(_\w+)?"
    r"|\w*scale_inv|scale_(weight|input)|(nested_)?(absmax|quant_map)|_?amax|SCB"
)
#: Words that mark a scale only beside a quantised tensor: norms and temperatures are called scale too.
_SCALE_WORD = re.compile(r"scale|zero|max|offset|shift|quant", re.IGNORECASE)
_WEIGHT = re.compile(r"weight|^W_q$|^codes$|^trellis$")
#: What a quantised layer and its neighbours hold besides scales.
_ORDINARY = re.compile(r"weight|\w*bias")
_PACKED = frozenset(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32))


def _is_narrow_float(element: Element) -> bool:
    return element.name.startswith(("float8", "float4"))


def quantized_keys(elements: Mapping[str, Element], *, complete: bool) -> set[str]:
    """The keys of scales and the like, and of the float8 tensors that they belong with.

    float8 without any scale holds plain values and may be cast, unless the keys are not ``complete``.
    """
    layers: dict[str, bool] = {}  # those with a quantised tensor, and whether it is named as a weight
    for key, element in elements.items():
        if element.name in _PACKED or _is_narrow_float(element):
            layer, _, leaf = key.rpartition(".")
            layers[layer] = layers.get(layer, False) or bool(_WEIGHT.search(leaf))

    def is_scale(key: str, element: Element) -> bool:
        layer, _, leaf = key.rpartition(".")
        if _SCALE.fullmatch(leaf) or element.name == "float8_e8m0fnu":
            return True
        if not element.is_floating or _is_narrow_float(element) or _ORDINARY.fullmatch(leaf):
            return False
        near = layer in layers or ("." in layer and layer.rpartition(".")[0] in layers)
        return layers.get(layer, False) or (near and bool(_SCALE_WORD.search(leaf)))

    scales = {key for key, element in elements.items() if is_scale(key, element)}
    if complete and not scales:
        return scales
    # bitsandbytes may pack 4-bit values into any dtype, and names their scales as parts of the weight.
    packed = {key.removesuffix(".absmax") for key in scales} & elements.keys()
    return scales | packed | {key for key, element in elements.items() if _is_narrow_float(element)}
