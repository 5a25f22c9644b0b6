"""The compiled half of ``hc.math`` and ``hc.sparse``. Only ``state`` is imported when the code is cached.

A builtin (``pointwise``, ``reduction``, ``indexed``, ``nonzero``, ``merge``, ``coordinates``) reads its
arguments through ``call``, lays them out as a ``nest`` of loops, and hands blocks of that nest to a kernel
(``formulas``, ``folds``, ``picks``, ``segments``). Each builtin serves both hosts; each kernel serves one
dtype.
"""
