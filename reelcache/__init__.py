"""Extract video features once into a zarr store, then search them and train on them.

    data = reelcache.open("store").dataset("nextqa")
    data["appearance"]["6037747123"]

Each command is a function here too, and returns what its `--json` prints.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelcache.features.common.errors import Error as Error

if TYPE_CHECKING:
    from reelcache.extract.extractor import Extractor as Extractor
    from reelcache.extract.media.video import Video as Video
    from reelcache.features.adapters import dask_array as dask_array
    from reelcache.features.adapters import torch_dataset as torch_dataset
    from reelcache.features.store import Store
    from reelcache.features.store.copying import copy as copy
    from reelcache.features.store.erasure import erase as erase
    from reelcache.features.store.listing import ls as ls
    from reelcache.features.store.removal import gc as gc
    from reelcache.features.store.verification import verify as verify
    from reelcache.pipelines.asking import ask as ask
    from reelcache.pipelines.comparing import compare as compare
    from reelcache.pipelines.debias import debias as debias
    from reelcache.pipelines.demo import demo as demo
    from reelcache.pipelines.diagnosis import doctor as doctor
    from reelcache.pipelines.exchange import export_features as export_features
    from reelcache.pipelines.exchange import import_features as import_features
    from reelcache.pipelines.extraction.command import extract_features as extract_features
    from reelcache.pipelines.extraction.command import fetch_weights as fetch_weights
    from reelcache.pipelines.pages import report as report
    from reelcache.pipelines.pages import show as show
    from reelcache.pipelines.predicting import predict as predict
    from reelcache.pipelines.reference import settings as settings
    from reelcache.pipelines.reproduction.command import reproduce as reproduce
    from reelcache.pipelines.scoring import score as score
    from reelcache.pipelines.search import search as search
    from reelcache.pipelines.sweep.command import sweep as sweep
    from reelcache.pipelines.training import evaluate as evaluate
    from reelcache.pipelines.training import train_model as train_model
    from reelcache.pipelines.tuning import tune_text as tune_text

__version__ = "0.3.0"

# Imported on first use, so that reading a store does not pay for torch.
_MODULES = {
    "Extractor": "extract.extractor",
    "Video": "extract.media.video",
    "ask": "pipelines.asking",
    "compare": "pipelines.comparing",
    "copy": "features.store.copying",
    "dask_array": "features.adapters",
    "debias": "pipelines.debias",
    "demo": "pipelines.demo",
    "doctor": "pipelines.diagnosis",
    "erase": "features.store.erasure",
    "evaluate": "pipelines.training",
    "export_features": "pipelines.exchange",
    "extract_features": "pipelines.extraction.command",
    "fetch_weights": "pipelines.extraction.command",
    "gc": "features.store.removal",
    "import_features": "pipelines.exchange",
    "ls": "features.store.listing",
    "predict": "pipelines.predicting",
    "report": "pipelines.pages",
    "reproduce": "pipelines.reproduction.command",
    "score": "pipelines.scoring",
    "search": "pipelines.search",
    "settings": "pipelines.reference",
    "show": "pipelines.pages",
    "sweep": "pipelines.sweep.command",
    "torch_dataset": "features.adapters",
    "train_model": "pipelines.training",
    "tune_text": "pipelines.tuning",
    "verify": "features.store.verification",
}


def open(store: str | Path) -> "Store":
    """Open a store for reading: a folder, or s3://bucket/prefix. Never creates anything."""
    from reelcache.features.store import Store

    return Store.open(store)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'reelcache' has no attribute {name!r}")
    return getattr(import_module(f"reelcache.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return ["Error", "open", *_MODULES]
