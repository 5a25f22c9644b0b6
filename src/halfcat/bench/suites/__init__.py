"""A suite has ``cases(settings)``, which yields ``Case`` objects one at a time, and ``TARGETS``."""

SUITES = (
    *("joins", "cuts", "tiny", "gradients", "preallocated", "after_torch", "sweep", "startup"),
    *("loader", "padding", "growth", "math", "sparse", "files", "ranks"),
)
DEFAULT_SUITES = ("joins", "cuts")
#: What ``--device cuda`` runs.
CUDA_SUITES = ("cuda",)
