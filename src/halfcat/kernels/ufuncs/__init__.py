"""The compiled inner loops of ``halfcat.ufuncs``. Only ``state`` is imported when the code is cached.

NumPy calls a trampoline (``calls``), which finds its ``Loop`` and runs a driver (``elementwise``,
``tables``, ``reductions``, ``products``, ``matrices``). Drivers are compiled once. They call kernels that
serve one half type each, and hand whatever they are unsure of to the loop that they replaced.
"""
