"""Compiled code that moves or computes on described arrays. It knows neither NumPy nor torch."""
