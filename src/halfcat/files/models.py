"""Model folders and their indexes, as transformers and diffusers write them: which files hold the weights."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from halfcat.files.messages import listed
from halfcat.files.names import ordered, series_of
from halfcat.files.stored import Contents, regular_status

#: What the files of a checkpoint are called before their numbers and suffix. The first is the default.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
#: The file that ``from_pretrained`` would load, in the order in which it looks.
_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
)
#: Variants such as fp16 are named before or after the word index.
_INDEX = re.compile(r"\.safetensors(\.\w+)?\.index(\.\w+)?\.json$", re.IGNORECASE)


class Index(NamedTuple):
    name: str
    weight_map: dict[str, str]  # from a key to the path of its file
    metadata: dict[str, Any]


class Model(NamedTuple):
    """What one input stands for."""

    names: list[str]
    folder: str | None = None  # None for a file that was given by itself
    shard_index: Index | None = None


def read_json(name: str) -> dict[str, Any]:
    regular_status(name)
    try:
        value = json.loads(Path(name).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return value


def _shard_path(index: str, shard: str) -> str:
    """Only the name is judged. The file may be a link that leads anywhere, as in the hub's cache."""
    path = PurePath(shard)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{index} names {shard!r}, which leads out of its folder")
    if path.suffix.lower() != ".safetensors":
        raise ValueError(f"{index} names {shard!r}, which is not a .safetensors file")
    if not os.path.exists(name := os.path.join(os.path.dirname(index), path)):
        raise FileNotFoundError(f"{name} is missing, and {index} names it")
    return name


def _indexed(name: str) -> Model:
    index = read_json(name)
    shards, metadata = index.get("weight_map"), index.get("metadata")
    if not shards or not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError(f"{name} has no weight_map from keys to file names")
    paths = {shard: _shard_path(name, shard) for shard in sorted(set(shards.values()))}
    weight_map = {key: paths[shard] for key, shard in shards.items()}
    return Model(
        ordered(list(dict.fromkeys(paths.values())), "natural"),
        os.path.dirname(name) or ".",
        Index(name, weight_map, metadata if isinstance(metadata, dict) else {}),
    )


def _entries(folder: str) -> list[str]:
    """The index or the files to read: those with a known name, or else the only ones that there are."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    for found in (
        [name for name in _ENTRIES if name in names][:1],
        list(filter(_INDEX.search, names)),
        [name for name in names if name.lower().endswith(".safetensors")],
        [name for name in names if name.lower().endswith(".npy")],
    ):
        if len(set(map(series_of, found))) > 1 or (len(found) > 1 and _INDEX.search(found[0])):
            raise ValueError(
                f"{folder} holds different sets of files: give those you mean of {listed(sorted(found))}"
            )
        if found:
            return [os.path.join(folder, name) for name in ordered(found, "natural")]
    inner = sorted({path.parent.name for path in Path(folder).glob("*/*.safetensors")})
    advice = f": give one of its folders {listed(inner)}" if inner else ""
    raise ValueError(f"{folder} holds no .safetensors or .npy files{advice}")


def resolve(name: str) -> Model:
    """The files of a folder or an index, or the file itself."""
    folder = name if os.path.isdir(name) else None
    names = _entries(name) if folder else [name]
    return _indexed(names[0]) if _INDEX.search(names[0]) else Model(names, folder)


def _siblings(names: Iterable[str]) -> list[str]:
    """The other files whose names differ only in their numbers from one of these in the same folder."""
    paths = set(map(Path, names))
    series = {(path.parent, series_of(path.name)) for path in paths}
    others = {path for folder in {path.parent for path in paths} for path in folder.glob("*")} - paths
    return sorted(str(path) for path in others if (path.parent, series_of(path.name)) in series)


def check_index(index: Index, contents: Mapping[str, Contents]) -> Sequence[str]:
    """Refuse a key that is not where the index says, and warn of the keys and shards that it omits."""
    for key, name in index.weight_map.items():
        if key not in contents[name].arrays:
            raise ValueError(f"{key!r} is not in {name}, where {index.name} says that it is")
    unlisted = []
    for name, (arrays, _) in contents.items():
        for key in arrays:
            if key not in index.weight_map:
                unlisted.append(key)
            elif (expected := index.weight_map[key]) != name:
                raise ValueError(f"{key!r} is in {name}, but {index.name} says that it is in {expected}")
    omitted = {"keys, which are kept": unlisted, "shards, which are not read": _siblings(contents)}
    return [
        f"{index.name} does not list these {what}: {listed(names)}"
        for what, names in omitted.items()
        if names
    ]
