"""``Buffer`` is in ``growing``, and the compiled form of its usual append in ``native``."""

from halfcat.buffer.growing import Buffer

__all__ = ["Buffer"]
