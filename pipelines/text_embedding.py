"""Puts texts into the space of a stage's rows, by the text tower of that stage's own model."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from reelcache.extract.extractors.text.encoder import misfit
from reelcache.extract.registry import with_old_defaults
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.common.digests import open_memory
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Array
from reelcache.features.store import StageRecord
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import locate_text_model
from reelcache.pipelines.extraction.plan import recorded_revisions
from reelcache.train.probe.zero_shot import has_text_tower

_BATCH = 64


def locate_text_tower(stage: Stage) -> Weights:
    """Downloads the tokenizer, which the stage itself has no use for."""
    library = Library(stage.name, stage.weights.revisions, may_download=True, own_code=False)
    return locate_text_model(library, stage.recipe["model"], stage.recipe["weights"], companions=())


def embed_texts(
    record: StageRecord,
    texts: Sequence[str],
    moved_to: str | Path | None = None,
    device: str = "cpu",
) -> Array:
    """(N, D), as long as the model's logit scale. A text that was read before needs no model."""
    model = record.recipe.get("model")
    if not (model and has_text_tower(record)):
        raise UsageError(
            "These rows are not from an image or sound model that also reads text, as SigLIP, "
            f"CLIP and CLAP do{f', but from {model}' if model else ''}. Extract --recipe modern, "
            "or use --like."
        )
    keys, vectors = {text: digest_json([record.fingerprint, text]) for text in texts}, {}
    with closing(open_memory("texts", "key TEXT PRIMARY KEY, vector BLOB")) as memory:
        with suppress(sqlite3.Error):
            for text, key in keys.items():
                for [stored] in memory.execute("SELECT vector FROM texts WHERE key = ?", [key]):
                    vectors[text] = np.frombuffer(stored, np.float32)
        if unread := [text for text in keys if text not in vectors]:
            for batch in _read(_same_model(record, moved_to), model, unread, device):
                vectors |= batch
                rows = [(keys[text], vector_D.tobytes()) for text, vector_D in batch.items()]
                with suppress(sqlite3.Error), memory:
                    memory.executemany("INSERT OR REPLACE INTO texts VALUES (?, ?)", rows)
    return np.stack([vectors[text] for text in texts])


def _same_model(record: StageRecord, moved_to: str | Path | None) -> Weights:
    name = record.recipe.get("extractor", "stage")
    recipe = {**record.recipe, "weights": str(moved_to)} if moved_to else record.recipe
    spec = with_old_defaults(name, recipe, record.recipe)
    stage = resolve_stages({name: spec}, recorded_revisions([record]), own_code=False)[name]
    if record.fingerprint != stage.fingerprint:
        raise UsageError(
            f"The files of {recipe['model']} are not those that the rows were extracted with. "
            "Restore them, or extract again with --replace."
        )
    return locate_text_tower(stage)


def _read(
    weights: Weights, model: str, texts: list[str], device: str
) -> Iterator[dict[str, Array]]:
    import torch

    from reelcache.extract.engine.device import kernel_choices
    from reelcache.extract.extractors.text.networks import build_text_tower
    from reelcache.train.loop.machine import find_device, on_device

    found = find_device(device)
    with on_device(found), progress("Reading texts", len(texts), "texts", True) as advance:
        with torch.random.fork_rng([]):  # a run's draws must not depend on what was remembered
            tower = build_text_tower(weights, found)
        by_length = defaultdict(list)
        for text, ids_L in zip(texts, tower.tokenize(texts), strict=True):
            if failure := misfit(model, len(ids_L), tower.max_tokens):
                raise UsageError(f"The text {text[:40]!r}… is too long: {failure.reason}.")
            by_length[len(ids_L)].append((text, ids_L))
        for alike in by_length.values():
            for start in range(0, len(alike), _BATCH):
                batch, ids = zip(*alike[start : start + _BATCH], strict=True)
                with torch.no_grad(), kernel_choices(found):
                    vectors_BD = tower(torch.tensor(np.stack(ids), device=found))["projected"]
                    vectors_BD = tower.logit_scale * torch.nn.functional.normalize(vectors_BD)
                yield dict(zip(batch, vectors_BD.cpu().numpy(), strict=True))
                advance(len(batch))
