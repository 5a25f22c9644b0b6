"""Exceptions that the ``except`` clauses written for NumPy and for torch both catch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


class ShapeError(ValueError, RuntimeError):
    """Shapes or sizes that do not fit together."""


class AxisError(np.exceptions.AxisError):
    """An axis that the input does not have. It is an IndexError and a ValueError."""


class CastError(TypeError, RuntimeError):
    """An ``out`` or ``dtype`` that the inputs cannot be cast to."""


class KernelsUnavailable(RuntimeError):
    """Compilation, or a probe of NumPy or torch, failed. The dispatcher turns this into one warning."""

    @classmethod
    @contextmanager
    def instead_of_errors(cls, cause: str) -> Iterator[None]:
        try:
            yield
        except (KernelsUnavailable, TimeoutError):  # the second comes from the program's own signal handler
            raise
        except Exception as error:
            raise cls(f"{cause} ({type(error).__name__}: {error})") from error
