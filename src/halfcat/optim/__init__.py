"""torch's optimizers for embedding tables, with float32 state and stochastic rounding of half weights."""

from halfcat.optim.optimizers import SGD, Adagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "SparseAdam"]
