"""Until the evidence script has moved to `Reading`."""

from reelcache.train.data.reading import _with_arrays as stage_index

__all__ = ["stage_index"]
