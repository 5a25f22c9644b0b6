"""The cores and the memory that the process may use, by its affinity, its cgroups and ``OMP_NUM_THREADS``."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}


def _cgroup_folders(controller: str) -> list[Path]:
    """The folders of the cgroups that can limit this process: its own and those above it."""
    groups = {}
    for line in (PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for line in (PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount may begin below the root of the hierarchy.
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            folders += [Path(mount_point, level) for level in (own, *own.parents)]
    return folders


@cache
def quota() -> int | None:
    """The whole cores that the tightest CPU quota pays for, at least 1; or None if there is no quota."""
    limits = []
    with suppress(OSError, ValueError):
        for folder in _cgroup_folders("cpu"):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, version 1
                with suppress(OSError, ValueError):  # "max" is no quota
                    time, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                    if time > 0:
                        limits.append(max(time // period, 1))
    return min(limits, default=None)


@cache
def memory() -> int:
    """The machine's bytes of memory, or the tightest limit of a cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        for folder, name in product(_cgroup_folders("memory"), ("memory.max", "memory.limit_in_bytes")):
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((folder / name).read_text()))
    return min(limits)


def openmp_places() -> set[int]:
    """The CPUs that OpenMP binds its threads to, or none if it binds no thread.

    OpenMP then pins the main thread to one core, whose affinity no longer says what the process may use.
    """
    cpus: set[int] = set()
    if _BINDING_VARIABLES.isdisjoint(os.environ):
        return cpus
    with suppress(OSError, AttributeError):
        maps = (PROCESS / "maps").read_text(errors="replace")
        for path in set(re.findall(r" (/.*/lib[gi]?omp[^/\n]*)$", maps, re.MULTILINE)):
            library = ctypes.CDLL(path)
            for place in range(library.omp_get_num_places()):
                members = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, members)
                cpus.update(members)
    return cpus


def usable(places: set[int]) -> int:
    """The number of cores, given ``openmp_places``."""
    cores = len(places or os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, quota() or cores, max(int(asked), 1) if asked.isdecimal() else cores)
