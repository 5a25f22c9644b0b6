"""``halfcat run``: an unchanged program with ``enable()``, and a report of where that counts.

``command`` starts the program's interpreter, whose ``startup/sitecustomize.py`` turns halfcat on. For a
report, ``observing`` has calls timed, ``tally`` adds them up, and ``report`` prints them.
"""
