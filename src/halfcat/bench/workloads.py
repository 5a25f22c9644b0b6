"""The joins that the suites time: seven regimes, each at five sizes, in the shapes of real models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from halfcat.bench.inputs import filled
from halfcat.bench.measure import Settings

KB, MB = 1024, 1024 * 1024
#: The smallest and largest result, and how many sizes are spread between them on a log scale.
SIZES, QUICK_SIZES = (64 * KB, 512 * MB, 5), (256 * KB, 8 * MB, 2)


@dataclass
class Work:
    name: str
    inputs: list[Any]
    dim: int
    stack: bool = False
    dtype: str | None = None


def _many(count: int, shape: tuple[int, ...], dtype: str = "float16") -> list[np.ndarray]:
    return [filled(shape, dtype, salt) for salt in range(count)]


def _fit(elements: int, *others: int) -> int:
    """The size of the one free axis."""
    return max(elements // math.prod(others), 2)


# Each recipe makes a join of about `n` result elements; `pick` chooses among its usual sizes.
Pick = Callable[..., int]


def kv_cache(n: int, pick: Pick) -> Work:
    heads, width = pick(8, 4, 12, 32), pick(128, 64, 80, 96)
    past = filled((1, heads, _fit(n, heads, width), width))
    return Work("KV cache and a new token", [past, filled((1, heads, 1, width), salt=1)], 2)


def embedding_shards(n: int, pick: Pick) -> Work:
    count, width = pick(4, 2, 3, 8), pick(768, 384, 1000, 1024)
    return Work("embedding shards", _many(count, (_fit(n, count, width), width)), 0)


def image_batch(n: int, pick: Pick) -> Work:
    side = min(pick(224, 96, 299, 384), math.isqrt(n // 12))
    return Work("image batch", _many(_fit(n, 3, side, side), (3, side, side)), 0, stack=True)


def _small_count(n: int, pick: Pick) -> int:
    return min(max(n // pick(128, 64, 200), 1000), pick(20_000, 5000, 50_000))


def feature_rows(n: int, pick: Pick) -> Work:
    count = _small_count(n, pick)
    return Work("feature rows", _many(count, (_fit(n, count),)), 0, stack=True)


def ragged_tokens(n: int, pick: Pick) -> Work:
    count, width = _small_count(n, pick), pick(32, 8, 24)
    rows = _fit(n, count, width)
    return Work(
        "ragged token states", [filled((1 + i * 7 % (2 * rows - 1), width), salt=i) for i in range(count)], 0
    )


def recommender(n: int, pick: Pick) -> Work:
    count, width = pick(26, 13, 40, 100), pick(16, 8, 12, 32)
    return Work("recommender features", _many(count, (_fit(n, count, width), width)), 1)


def point_cloud(n: int, pick: Pick) -> Work:
    widths = (3, 3, pick(1, 2, 4, 6))
    return Work("point cloud", [filled((_fit(n, sum(widths)), w), salt=i) for i, w in enumerate(widths)], 1)


def colour_planes(n: int, pick: Pick) -> Work:
    count, width = pick(3, 2, 4, 5), min(pick(1920, 640, 1001), math.isqrt(n))
    return Work("colour planes", _many(count, (_fit(n, count, width), width)), -1, stack=True)


def table_columns(n: int, pick: Pick) -> Work:
    count = pick(24, 9, 50, 128)
    return Work("table columns", _many(count, (_fit(n, count),)), -1, stack=True)


def rotary_pairs(n: int, pick: Pick) -> Work:
    return Work("rotary pairs", _many(2, (_fit(n, 2, 8, half := pick(64, 32, 40)), 8, half)), -1, stack=True)


def rotary_halves(n: int, pick: Pick) -> Work:
    heads, half = pick(8, 4, 32), pick(64, 32, 48)
    x = filled((_fit(n, heads, 2, half), heads, 2 * half)).swapaxes(0, 1)
    return Work("rotary halves", [x[..., half:], x[..., :half]], -1)


def transposed_weight(n: int, pick: Pick) -> Work:
    rows = math.isqrt(n // pick(2, 1, 8))
    cols = _fit(n, 2, rows)
    return Work("a weight and a transposed one", [filled((rows, cols)), filled((cols, rows), salt=1).T], 0)


def shared_key(n: int, pick: Pick) -> Work:
    heads, width, rope = pick(16, 8, 32), pick(128, 64, 96), pick(64, 16, 32)
    tokens = _fit(n, heads, width + rope)
    shared = np.broadcast_to(filled((tokens, 1, rope), salt=1), (tokens, heads, rope))
    return Work("keys and a broadcast part", [filled((tokens, heads, width)), shared], -1)


def decoded_images(n: int, pick: Pick) -> Work:
    side = min(pick(224, 96, 299), math.isqrt(n // 12))
    images = [image.transpose(2, 0, 1) for image in _many(_fit(n, 3, side, side), (side, side, 3))]
    return Work("HWC images viewed as CHW", images, 0, stack=True)


def to_half(n: int, pick: Pick) -> Work:
    count, width = pick(4, 2, 7), pick(768, 100, 1024)
    return Work(
        "float32 to float16", _many(count, (_fit(n, count, width), width), "float32"), 0, dtype="float16"
    )


def bytes_to_half(n: int, pick: Pick) -> Work:
    side = min(pick(224, 96, 299), math.isqrt(n // 12))
    return Work(
        "uint8 images to float16", _many(_fit(n, 3, side, side), (3, side, side), "uint8"), 0, True, "float16"
    )


def mixed_features(n: int, pick: Pick) -> Work:
    wide, narrow = pick(256, 64, 500), pick(13, 4, 40)
    rows = _fit(n // 2, wide + narrow)
    return Work("float16 beside float32", [filled((rows, wide)), filled((rows, narrow), "float32", 1)], 1)


def to_bfloat16(n: int, pick: Pick) -> Work:
    count, width = pick(3, 2, 5), pick(512, 72, 1000)
    return Work(
        "float32 to bfloat16", _many(count, (_fit(n, count, width), width), "float32"), 1, dtype="bfloat16"
    )


REGIMES: dict[str, tuple[Callable[[int, Pick], Work], ...]] = {
    "long runs": (kv_cache, embedding_shards, image_batch),
    "many small": (feature_rows, ragged_tokens),
    "narrow": (recommender, point_cloud),
    "interleaved": (colour_planes, rotary_pairs, table_columns),
    "strided": (rotary_halves, transposed_weight, shared_key, decoded_images),
    "casts": (to_half, bytes_to_half, mixed_features, to_bfloat16),
    "large": (embedding_shards, image_batch, kv_cache),
}
# Small inputs stop being small, and large results start being large, at this size.
_LARGE = 16 * MB


def workloads(settings: Settings, regimes: tuple[str, ...] = tuple(REGIMES)) -> Iterator[tuple[str, Work]]:
    """With a seed, the recipes, their proportions and the sizes are all drawn."""
    draw = Random(settings.seed)
    smallest, largest, steps = QUICK_SIZES if settings.quick else SIZES

    def pick(*usual: int) -> int:
        return usual[0] if settings.seed is None else draw.choice(usual)

    for regime in regimes:
        low, high = math.log(smallest), math.log(largest)
        if regime in ("many small", "long runs"):
            high = min(high, math.log(_LARGE))
        elif regime == "large":
            low, high = math.log(2 * _LARGE), max(high, math.log(4 * _LARGE))
        for i in range(steps):
            recipes = REGIMES[regime]
            if settings.seed is None:
                share, recipe = i / (steps - 1), recipes[i % len(recipes)]
            else:
                share, recipe = (i + draw.random()) / steps, draw.choice(recipes)
            yield regime, recipe(round(math.exp(low + share * (high - low))) // 2, pick)
