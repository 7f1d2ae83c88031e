"""Runs `-m module ...` or `script.py ...` as Python would, on the simulated device.

It is not `__main__.py`, which multiprocessing does not run again in the workers that it spawns.
"""

import runpy
import sys
from pathlib import Path

from tests.simulated_cuda import state
from tests.simulated_cuda.driver import install


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv:
        sys.exit("Usage: python -m tests.simulated_cuda.run (-m MODULE | SCRIPT) [ARGUMENT ...]")
    install()
    if not is_module:
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        print(state.report(), file=sys.stderr)
    sys.exit(bool(state.hazards))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    install()
