"""The compiled half of ``hc.take`` and ``hc.Loader``. Only ``state`` is imported when the code is cached.

The builtins ``batches`` and ``take`` allocate the results and cut the work into ``tasks``, which find
``items`` and move them with the copy kernels. ``order`` shuffles.
"""
