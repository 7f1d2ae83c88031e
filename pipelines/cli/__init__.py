"""The `reelcache` command. Each module adds its commands and imports its work only when run."""

import atexit
import gc
import io
import re
import signal
import sys
from types import FrameType

_STOPPED = 130
# torch, the loader and the thread library say so in errors of their own.
_NO_MEMORY = re.compile(
    "out of memory|allocate memory|bad_alloc|failed to map segment|can't start new thread", re.I
)


def main() -> None:
    # Collecting torch's objects, at import and at exit, would cost about a second.
    gc.set_threshold(20_000, 100)
    atexit.register(gc.freeze)
    signals = []

    def stop(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        raise KeyboardInterrupt

    # Docker and SLURM stop a job with SIGTERM; it keeps finished work just as Ctrl-C does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        _run()
    except (KeyboardInterrupt, Exception):
        if signals:  # an import that is interrupted may raise anything
            sys.exit(_STOPPED)
        raise


def _run() -> None:
    from reelcache.features.common.errors import Error
    from reelcache.features.common.progress import notify
    from reelcache.pipelines.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may lack "×" and "→"
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="reelcache")
    except Error as error:
        notify(f"Error: {error}")
        sys.exit(error.exit_status)
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            notify(
                "Error: there is not enough memory. Give the job more, try a smaller "
                "--set batch_size, or shorten the longest text or video."
            )
        elif isinstance(error, OSError):
            notify(f"Error: {error}")
        else:
            raise
        sys.exit(1)
