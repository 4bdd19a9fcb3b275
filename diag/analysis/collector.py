"""Makes the cyclic collector run rarely during a pass over a trace."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 50_000  # objects. It stays on, since the program's other threads may be making garbage


@contextmanager
def rare_collections() -> Iterator[None]:
    usual, *older = gc.get_threshold()
    gc.set_threshold(usual and max(usual, THRESHOLD), *older)
    try:
        yield
    finally:
        if usual != THRESHOLD:  # or another thread's pass set it, and will put it back
            gc.set_threshold(usual, *older)
