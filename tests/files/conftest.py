import numpy as np
import pytest

from halfcat.files import copying, tiles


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
            monkeypatch.setattr(tiles, name, nbytes)
        monkeypatch.setattr(copying, "_thread_count", lambda *arguments: 2)

    return choose
