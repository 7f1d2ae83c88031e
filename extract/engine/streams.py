"""On a CPU, batches run side by side, each on threads of its own.

Threads that share one batch wait for each other after every operator. That wastes the parts of a
network which are serial, and most of the time whenever a decoder or another job holds a core.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import torch

Output = TypeVar("Output")


def map_batches(
    function: Callable[[int, range], Output], lengths: Sequence[int], batch_size: int, streams: int
) -> list[list[Output]]:
    """For groups of these lengths, `function(group, rows)` of each one's batches, in order."""
    threads = torch.get_num_threads()
    streams = min(threads, streams)
    # A few groups are cut so that every stream gets an equal share; many even out by themselves.
    multiple = streams if len(lengths) < 2 * streams else 1
    batches = list(enumerate(_split(length, batch_size, multiple) for length in lengths))
    streams = min(streams, sum(len(ranges) for _, ranges in batches))
    if streams <= 1:
        return [[function(group, rows) for rows in ranges] for group, ranges in batches]
    pool = ThreadPoolExecutor(streams, initializer=_use_threads, initargs=(threads // streams,))
    try:
        running = [[pool.submit(function, g, rows) for rows in ranges] for g, ranges in batches]
        return [[future.result() for future in group] for group in running]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the streams also changed what new threads start with


def _split(length: int, largest: int, multiple: int) -> list[range]:
    count = min(-(-length // (largest * multiple)) * multiple, length)
    return [range(*ends) for ends in pairwise(length * step // count for step in range(count + 1))]


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call would undo the next line
    torch.set_num_threads(count)
