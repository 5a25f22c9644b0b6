"""A checked plan: the files to read and write, and what happens to each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfcat.files.inputs import Inputs
from halfcat.files.placement import Placement
from halfcat.files.staging import Folder, Output
from halfcat.files.stored import Contents, File, Stored


class Step(NamedTuple):
    """One tensor: it is joined from ``sources``, and cut into ``targets`` along one axis."""

    key: str
    how: str
    sources: Sequence[Stored]
    joined: Placement
    targets: list[Stored]
    cut: Placement


@dataclass
class Job:
    inputs: Inputs
    steps: list[Step]
    outputs: list[Output]
    warnings: list[str]
    folder: Folder | None = None  # which holds all the outputs


def lay_out(
    inputs: Inputs, steps: Sequence[Step], files: Sequence[File], metadata: dict[str, str]
) -> list[Output]:
    """Make each file's header, and give each step's targets their offsets."""
    arrays: dict[File, dict[str, Stored]] = {file: {} for file in files}
    for step in steps:
        for target in step.targets:
            arrays[target.file][step.key] = target
    outputs, offsets = [], {}
    for file, held in arrays.items():
        inputs.require_format(file.name)
        header, offsets[file] = inputs.format.lay_out(file, Contents(held, metadata))
        outputs.append(Output(file, header, len(header) + sum([array.nbytes for array in held.values()])))
    for step in steps:
        step.targets[:] = [Stored(a.file, offsets[a.file][step.key], *a[2:]) for a in step.targets]
    return outputs
