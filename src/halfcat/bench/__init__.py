"""``halfcat bench``: times the public calls beside their peers, interleaved, with results checked.

A suite is a module of this package with ``cases(settings)``, which yields ``Case`` objects one at a
time, and ``TARGETS``, a sequence of ``Target`` objects.
"""

SUITES = (
    *("joins", "cuts", "tiny", "gradients", "preallocated", "after_torch", "sweep", "startup"),
    *("loader", "padding", "growth", "math", "sparse", "files", "ranks"),
)
DEFAULT_SUITES = ("joins", "cuts")
#: What ``--device cuda`` runs.
CUDA_SUITES = ("cuda",)
