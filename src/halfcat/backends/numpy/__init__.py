"""NumPy as a backend: the Python half in ``backend``, the compiled half in ``native``."""
