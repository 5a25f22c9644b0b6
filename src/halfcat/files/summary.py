"""The plan of a job, as its caller sees it."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from halfcat.files.job import Job
from halfcat.files.stored import Stored


def _described(arrays: Sequence[Stored]) -> str:
    """Such as ``3 x float16 (2, 8) + float16 (1, 8)``."""
    kinds = groupby(f"{array.element.name} {array.shape}" for array in arrays)
    counted = ((len(list(run)), kind) for kind, run in kinds)
    return " + ".join(kind if count == 1 else f"{count} x {kind}" for count, kind in counted)


class Plan:
    """What a call wrote, or with ``dry_run`` would write. Printing it lists every file and tensor."""

    def __init__(self, job: Job) -> None:
        self._job, folder = job, job.folder
        self._removed = [Path(folder.name, name) for name in folder.stale(job.outputs)] if folder else []

    @property
    def inputs(self) -> list[Path]:
        """Every file that is read. Shards are in the order in which they are joined."""
        return [Path(file.name) for file in self._job.inputs.files]

    @property
    def outputs(self) -> list[Path]:
        return [Path(output.file.name) for output in self._job.outputs]

    @property
    def nbytes(self) -> int:
        """The size of all outputs together."""
        return sum(output.size for output in self._job.outputs)

    def __repr__(self) -> str:
        job = self._job
        return f"<Plan: {len(job.inputs.files)} read, {len(job.outputs)} written, {self.nbytes:,} bytes>"

    def __str__(self) -> str:
        job = self._job
        lines = [f"read   {file.name}" for file in job.inputs.files]
        for step in job.steps:
            shapes = f"{_described(step.sources)} -> {_described(step.targets)}"
            lines.append(f"  {step.key or 'array'}: {step.how}: {shapes}")
        lines += [f"write  {output.file.name} ({output.size:,} bytes)" for output in job.outputs]
        return "\n".join(lines + [f"remove {path}" for path in self._removed])
