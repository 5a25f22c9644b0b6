import pytest

import halfcat as hc
from halfcat.kernels.observation import observe, observer


@pytest.fixture
def taken():
    """With halfcat on and taking calls of any size: for each call of a hook, whether it did."""
    calls = []

    def enter(kind, nbytes):
        return 1

    def leave(was_taken, nanoseconds):
        calls.append(bool(was_taken))
        return 0

    with hc.options(delegate=False), hc.enable():
        observe(enter, leave)
        try:
            yield calls
        finally:
            observer.enter = 0
