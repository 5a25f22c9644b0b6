"""programs/tabular_train.py, unchanged: three epochs of a small network over a TensorDataset.

whole_programs.py times the other programs, of which some gain more and most gain nothing.
"""

import runpy
import sys
from pathlib import Path

from whole_jobs import Job, Way

PROGRAM = Path(__file__).parents[1] / "programs" / "tabular_train.py"


def prepare(folder, scale):
    """The program makes its own data, of one size."""


def index_select(folder):
    """The program with a loop in place of its DataLoader. It draws the same numbers, for the same order."""
    import torch

    def draw():
        return torch.empty((), dtype=torch.int64).random_().item()

    def batches(subset, size, shuffle=False):
        rows = torch.tensor(subset.indices)
        draw()
        if shuffle:
            rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(draw()))]
        return ([x.index_select(0, own) for x in subset.dataset.tensors] for own in rows.split(size))

    torch.utils.data.DataLoader = batches
    sys.path.insert(0, str(PROGRAM.parent))
    runpy.run_path(str(PROGRAM))
    sys.exit()  # it has printed its own result


JOB = Job(
    "Unchanged torch program",
    Way("`python`", arguments=(PROGRAM,)),
    (Way("rewritten with `index_select`", index_select),),
    Way("`halfcat run`", arguments=("-m", "halfcat", "run", PROGRAM)),
)
