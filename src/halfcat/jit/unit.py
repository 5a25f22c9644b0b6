"""The name of a piece of compiled code. Importing this module loads neither Numba nor LLVM."""

from typing import Any, NamedTuple


class Unit(NamedTuple):
    """``module.function(*parameters)`` returns the ``@compiled`` functions of one object file.

    The parameters travel to the compiler's process as JSON, so a tuple arrives as a list.
    """

    module: str
    function: str
    parameters: tuple[Any, ...] = ()
