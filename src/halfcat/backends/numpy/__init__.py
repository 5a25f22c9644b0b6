"""NumPy: the Python half is in ``backend``, the compiled half in ``native``, its structs in ``internals``."""
