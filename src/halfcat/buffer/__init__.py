"""``Buffer`` is in ``growing``, where the pickles of release 0.2.0 look for it."""

from halfcat.buffer.growing import Buffer

__all__ = ["Buffer"]
