"""The compiled half of ``hc.math`` and ``hc.sparse``. Only ``state`` is imported when the code is cached.

A builtin (``pointwise``, ``reduction``, ``topk``, ``indexed``, ``nonzero``, ``merge``, ``coordinates``) reads
its arguments through ``call``, lays them out in an ``iterator``, and hands blocks of that to a kernel
(``formulas``, ``reduce``, ``matvec``, ``gather_scatter``, ``scatter_add``, ``segments``). Each builtin serves
both backends; each kernel serves one dtype.
"""
