"""On a CPU, batches run side by side, each on threads of its own.

Threads that share one batch wait for each other after every operator. That wastes the parts of a
network which are serial, and most of the time whenever a decoder or another job holds a core.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import torch

Unit = TypeVar("Unit")
Output = TypeVar("Output")

_MOST_STREAMS = 8  # each holds a batch's activations


def map_batches(
    function: Callable[[list[Unit]], Output], groups: Sequence[list[Unit]], batch_size: int
) -> list[list[Output]]:
    """For each group, the outputs of its batches in order."""
    threads = torch.get_num_threads()
    streams = min(threads, _MOST_STREAMS)
    # A few groups are cut so that every stream gets an equal share; many even out by themselves.
    multiple = streams if len(groups) < 2 * streams else 1
    batches = [_split(group, batch_size, multiple) for group in groups]
    streams = min(streams, sum(map(len, batches)))
    if streams <= 1:
        return [[function(batch) for batch in group] for group in batches]
    pool = ThreadPoolExecutor(streams, initializer=_use_threads, initargs=(threads // streams,))
    try:
        running = [[pool.submit(function, batch) for batch in group] for group in batches]
        return [[future.result() for future in group] for group in running]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the streams also changed what new threads start with


def _split(units: list[Unit], largest: int, multiple: int) -> list[list[Unit]]:
    count = min(-(-len(units) // (largest * multiple)) * multiple, len(units))
    cuts = (len(units) * step // count for step in range(count + 1))
    return [units[start:end] for start, end in pairwise(cuts)]


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call would undo the next line
    torch.set_num_threads(count)
