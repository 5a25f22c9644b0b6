"""The compiled half of ``hc.optim``. Only ``rules`` and ``state`` are imported when the code is cached.

``step`` is the builtin, which sorts each gradient and cuts the work into tasks. ``rows`` has the kernels,
which evaluate ``rules`` on the vectors of ``floats``.
"""
