"""The compiled half of ``hc.take`` and ``hc.Loader``. Only ``state`` is imported when the code is cached.

``batches`` is the builtin, which allocates the results and cuts the work into ``tasks``. Those find and copy
``rows`` with the copy kernels. ``order`` shuffles.
"""
