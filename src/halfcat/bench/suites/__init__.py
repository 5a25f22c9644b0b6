"""A suite has ``cases(settings)``, which yields ``Case`` objects one at a time, and ``TARGETS``."""

from pkgutil import iter_modules

DEFAULT_SUITES = ("joins", "cuts")
#: What ``--device cuda`` runs.
CUDA_SUITES = ("cuda",)
SUITES = tuple(module.name for module in iter_modules(__path__) if module.name not in CUDA_SUITES)
