"""torch: ``backend`` is the Python half, ``native`` the compiled half, ``internals`` all that is private."""
