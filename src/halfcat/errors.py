"""Exceptions that the ``except`` clauses written for NumPy and for torch both catch."""

import numpy as np


class ShapeError(ValueError, RuntimeError):
    """Shapes or sizes that do not fit together."""


class AxisError(np.exceptions.AxisError):
    """An axis that the input does not have. It is an IndexError and a ValueError."""


class CastError(TypeError, RuntimeError):
    """An ``out`` or ``dtype`` that the inputs cannot be cast to."""
