"""Small tensors, copied many at a time, so that neighbours in a file share one read or write."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from halfcat.files.elements import conversion, is_all_finite
from halfcat.files.job import Step
from halfcat.files.scratch import ScratchBuffers, castable, difference, refuse_overflow
from halfcat.files.stored import Stored, byte_range

#: A tensor whose sources and targets together have more bytes than this is copied in tiles, which cost
#: more Python and fewer copies in memory.
SMALL_BYTES = 512 << 10
#: A bundle of this size stays in the CPU's cache. Smaller ones cost more system calls.
BUNDLE_BYTES = 2 << 20


class Bundle(NamedTuple):
    steps: list[Step]
    room: int  # the bytes of their sources and targets
    nbytes: int  # of their targets


def bundled(steps: Iterable[Step]) -> tuple[list[Bundle], list[Step]]:
    """Bundles of the small steps, and the other steps."""
    bundles, large, small, room, nbytes = [], [], [], 0, 0
    for step in steps:
        written = sum([array.nbytes for array in step.targets])
        moved = written + sum([array.nbytes for array in step.sources])
        if moved > SMALL_BYTES:
            large.append(step)
        elif written:
            small.append(step)
            room, nbytes = room + moved, nbytes + written
            if room >= BUNDLE_BYTES:
                bundles.append(Bundle(small, room, nbytes))
                small, room, nbytes = [], 0, 0
    return [*bundles, Bundle(small, room, nbytes)] if small else bundles, large


def _laid_out(
    arrays: Sequence[Stored], buffer: np.ndarray
) -> tuple[list[np.ndarray], list[tuple[Stored, np.ndarray]]]:
    """A raw view of ``buffer`` for each array, and the ranges of files that hold them, with their bytes."""
    views: list = [None] * len(arrays)
    starts, at, last, end = [], 0, None, 0
    for _, offset, i in sorted([(id(array.file), array.offset, i) for i, array in enumerate(arrays)]):
        file, _, shape, element, fortran = arrays[i]
        if file is not last or offset != end:
            starts.append((file, offset, at))
        view = views[i] = np.ndarray(shape or 1, element.raw(), buffer, at, None, "F" if fortran else "C")
        last, end, at = file, offset + view.nbytes, at + view.nbytes
    stops = [*(start for _, _, start in starts[1:]), at]
    return views, [
        (byte_range(file, offset, stop - start), buffer[start:stop])
        for (file, offset, start), stop in zip(starts, stops, strict=True)
        if stop > start
    ]


def _rearrange(
    step: Step, sources: list[np.ndarray], targets: list[np.ndarray], buffers: ScratchBuffers
) -> None:
    element, raw = step.targets[0].element, targets[0].dtype
    converts, rounds, _ = conversion(frozenset([array.element for array in step.sources]), element)
    if converts:
        sources = [x.view(array.element.numeric()) for x, array in zip(sources, step.sources, strict=True)]
    for first, copy in step.joined.repeats:
        expected, found = (sources[box.array][box.in_array()] for box in (first, copy))
        if found.astype(expected.dtype, copy=False).tobytes() != expected.tobytes():
            raise difference(step.key, step.sources[copy.array], step.sources[first.array])

    whole = targets[0] if len(targets) == 1 else np.empty(step.cut.shape, raw)
    values = whole.view(element.numeric()) if converts else whole
    for axis, place, boxes in step.joined.indices:
        pieces = [sources[array][part] for array, part in boxes]
        buffers.join(castable(pieces, values.dtype) if converts else pieces, axis, values[place])
    if rounds and not is_all_finite(values):
        refuse_overflow(step.key, zip(step.sources, sources, strict=True), values.dtype)

    if len(targets) > 1:
        ((axis, _, boxes),) = step.cut.indices
        buffers.cut(whole, axis, [targets[array][part] for array, part in boxes])
        for _, copy in step.cut.repeats:
            targets[copy.array][copy.in_array()] = whole[copy.in_whole()]


def copy_bundle(steps: Sequence[Step], buffers: ScratchBuffers) -> None:
    read, reads = _laid_out([array for step in steps for array in step.sources], buffers.spare)
    written, writes = _laid_out([array for step in steps for array in step.targets], buffers.main)
    for stored, content in reads:
        stored.read((0,), content)
    sources, targets = iter(read), iter(written)
    for step in steps:
        _rearrange(
            step, [*islice(sources, len(step.sources))], [*islice(targets, len(step.targets))], buffers
        )
    for stored, content in writes:
        stored.write((0,), content)
