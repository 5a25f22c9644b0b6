"""Fast joins, cuts and batches of NumPy arrays and PyTorch tensors, half precision first."""

from halfcat.cpu.runtime import empty_cache
from halfcat.cuts import chunk, split, unstack
from halfcat.errors import AxisError, ShapeError
from halfcat.joins import cat, stack
from halfcat.settings import options
