"""Building millions of small objects, which Python's cycle collector would scan again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """What was built counts as old afterwards, and is still collected in the end."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > 100_000 and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
