"""NumPy as a host: the Python half in ``host``, the compiled half in ``native``."""
