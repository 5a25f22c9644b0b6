"""Arithmetic, reductions, products and indexing for float16 and bfloat16, on NumPy arrays and torch tensors.

The names and the order of the arguments are torch's. Results are rounded once, from wide arithmetic.
"""

from halfcat.math.elementwise import (
    add,
    astype,
    clamp,
    div,
    eq,
    fmod,
    ge,
    gt,
    le,
    lt,
    mul,
    ne,
    remainder,
    sub,
)
from halfcat.math.indexing import (
    gather,
    index_add,
    index_fill,
    index_select,
    nonzero,
    put,
    scatter,
    scatter_add,
)
from halfcat.math.linalg import dot, matmul, normalize
from halfcat.math.neighbors import nearest
from halfcat.math.reductions import amax, amin, mean, norm, std, sum, var
from halfcat.math.searching import argmax, argmin, topk

__all__ = [
    "add",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "astype",
    "clamp",
    "div",
    "dot",
    "eq",
    "fmod",
    "gather",
    "ge",
    "gt",
    "index_add",
    "index_fill",
    "index_select",
    "le",
    "lt",
    "matmul",
    "mean",
    "mul",
    "ne",
    "nearest",
    "nonzero",
    "norm",
    "normalize",
    "put",
    "remainder",
    "scatter",
    "scatter_add",
    "std",
    "sub",
    "sum",
    "topk",
    "var",
]
