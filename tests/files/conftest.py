import json

import numpy as np
import pytest

from halfcat.files import bundles, copying, transfers


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def shards():
    """Saves arrays as .npy files, and returns their names."""

    def save(*arrays):
        names = [f"s{i}.npy" for i in range(len(arrays))]
        for name, array in zip(names, arrays, strict=True):
            np.save(name, array)
        return names

    return save


@pytest.fixture
def tile_bytes(monkeypatch):
    """Sets the size of a tile, so that small arrays take many tiles and several threads."""

    def choose(nbytes):
        for name in ("TILE_BYTES", "SHARE_BYTES", "LARGEST_TILE_BYTES"):
            monkeypatch.setattr(transfers, name, nbytes)
        monkeypatch.setattr(bundles, "SMALL_BYTES", nbytes)
        monkeypatch.setattr(bundles, "BUNDLE_BYTES", 4 * nbytes)
        monkeypatch.setattr(copying, "_thread_count", lambda *arguments: 2)

    return choose


@pytest.fixture
def damaged_json():
    """Yields the bytes of a JSON value with one part replaced or removed, or with one byte changed."""
    junk = [None, True, -1, 0, 1, 5, 2**70, 0.5, "", "x", "..", "/", "a\0.safetensors", [], [[]], [1, 1], {}]

    def mutated(rng, value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
            return junk[rng.integers(len(junk))]
        value = value.copy()
        place = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
        if rng.random() < 0.2:
            del value[place]
        else:
            value[place] = mutated(rng, value[place])
        return value

    def damaged(rng, value, count):
        yield from (json.dumps(value).encode(), b"", b"[" * 100_000)
        for _ in range(count // 2):
            yield json.dumps(mutated(rng, value)).encode()
            text = bytearray(json.dumps(value).encode())
            text[rng.integers(len(text))] = rng.integers(128 if rng.random() < 0.9 else 256)
            yield bytes(text)

    return damaged
