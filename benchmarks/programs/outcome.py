"""What each program prints: a digest of its outputs, and how long it worked after its imports."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any


def print_outcome(main: Callable[[], Iterable[Any]]) -> None:
    started = time.perf_counter()
    outputs = list(main())
    seconds, digest = time.perf_counter() - started, hashlib.sha256()
    for output in outputs:
        digest.update((output.detach().double().numpy() if hasattr(output, "detach") else output).tobytes())
    print(digest.hexdigest(), seconds)
