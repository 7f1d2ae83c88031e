"""The feature store. docs/internals/store.md specifies its format."""

from reelcache.features.store.dataset import Dataset
from reelcache.features.store.dataset_writer import DatasetWriter
from reelcache.features.store.feature import Feature
from reelcache.features.store.records import StageRecord
from reelcache.features.store.store import Store

__all__ = ["Dataset", "DatasetWriter", "Feature", "StageRecord", "Store"]
