"""Puts texts into the space of a stage's rows, by the text tower of that stage's own model."""

from collections.abc import Sequence
from pathlib import Path

from reelcache.extract.extractors.text.encoder import misfit
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.store import StageRecord
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import locate_text_model
from reelcache.pipelines.extraction.plan import recorded_revisions

_EMBEDDING = ("appearance", "image", "audio")  # the extractors whose rows are a model's own vectors


def has_text_tower(record: StageRecord) -> bool:
    if record.identity.get("extractor") not in _EMBEDDING or "source" in record.identity:
        return False
    return bool(record.info.get("text_tower")) and not record.info.get("random_weights")


def locate_text_tower(stage: Stage) -> Weights:
    """Downloads the tokenizer, which the stage itself has no use for."""
    library = Library(stage.name, stage.weights.revisions, may_download=True, own_code=False)
    return locate_text_model(library, stage.recipe["model"], stage.recipe["weights"], companions=())


def embed_texts(
    record: StageRecord, texts: Sequence[str], moved_to: str | Path | None = None
) -> Array:
    """Unit vectors (N, D), whose cosines with the stage's "features" say how well they fit."""
    name, model = record.recipe.get("extractor", "stage"), record.recipe.get("model")
    if not (model and has_text_tower(record)):
        raise UsageError(
            f"These rows are not from a model that also reads text, as SigLIP, CLIP and CLAP do"
            f"{f', but from {model}' if model else ''}. Extract --recipe modern, or use --like."
        )
    revisions = recorded_revisions([record])
    recipe = {**record.recipe, "weights": str(moved_to)} if moved_to else record.recipe
    stage = resolve_stages({name: recipe}, revisions, own_code=False)[name]
    if record.fingerprint != stage.fingerprint:
        raise UsageError(
            f"The files of {model} are not those that the rows were extracted with. Restore them, "
            "or extract again with --replace."
        )
    weights = locate_text_tower(stage)

    import torch

    from reelcache.extract.extractors.text.networks import build_text_tower

    tower, vectors = build_text_tower(weights, torch.device("cpu")), []
    for ids_L in tower.tokenize(list(texts)):
        if failure := misfit(model, len(ids_L), tower.max_tokens):
            raise UsageError(f"The text is too long: {failure.reason}.")
        with torch.no_grad():
            vectors.append(tower(torch.tensor(ids_L)[None])["projected"])
    return torch.nn.functional.normalize(torch.cat(vectors)).numpy()
