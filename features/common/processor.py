"""What this machine's CPU can do."""

from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def has_bfloat16_units() -> bool:
    """Other processors emulate them, which is slower than float32."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False
