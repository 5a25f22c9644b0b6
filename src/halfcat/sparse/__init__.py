"""Sparse COO torch tensors in float16 and bfloat16: duplicates are summed wide and rounded once."""

from halfcat.sparse.functions import add, coalesce, index_select, mul, sum, to_dense
from halfcat.sparse.overrides import enable

__all__ = ["add", "coalesce", "enable", "index_select", "mul", "sum", "to_dense"]
