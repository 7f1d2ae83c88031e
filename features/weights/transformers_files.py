"""Loads transformers models from files that are already on disk. Their code is never trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.weights.checkpoints import read_tensors, refuse_misfit
from reelcache.features.weights.library import CHECKPOINT, Weights


def load_companion(auto_class: Any, weights: Weights, **options: Any) -> Any:
    """A model's config, tokenizer or processor."""
    with _quiet():
        return auto_class.from_pretrained(
            weights.folder, local_files_only=True, trust_remote_code=False, **options
        )


def load_model(weights: Weights, mapping: Any = None, precision: str = "float32") -> Any:
    """The model of `mapping` that the config names. A pooler without weights is removed."""
    import torch
    import transformers

    mapping = transformers.MODEL_MAPPING if mapping is None else mapping
    config = load_companion(transformers.AutoConfig, weights)
    config._attn_implementation = None  # the file could name a kernel to fetch and run
    if type(config) not in mapping:
        raise UsageError(f"a {config.model_type} model cannot serve this stage.")
    classes = mapping[type(config)]
    model_class = classes[0] if isinstance(classes, tuple) else classes
    with _quiet():
        if weights.random:
            return model_class(config).to(getattr(torch, precision))
        checkpoint = weights.files.get(CHECKPOINT)
        model, report = model_class.from_pretrained(
            None if checkpoint else weights.folder,
            config=config,
            state_dict=read_tensors(checkpoint) if checkpoint else None,
            dtype=getattr(torch, precision),
            local_files_only=True,
            ignore_mismatched_sizes=True,  # to be refused below, by name
            output_loading_info=True,
        )
    missing = {key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")}
    if poolers := {key for key in missing if key.startswith("pooler.")}:
        model.pooler = None  # classifiers are saved without it
    # Heads may be left over, but not further layers of the network itself.
    own = {_without_numbers(key) for key in model.state_dict()}
    extra = [
        key
        for key in report["unexpected_keys"]
        if _without_numbers(key.removeprefix(f"{model.base_model_prefix}.")) in own
    ]
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    refuse_misfit(
        checkpoint or weights.folder, missing=missing - poolers, misshapen=misshapen, extra=extra
    )
    return model


def _without_numbers(key: str) -> str:
    return ".".join(step for step in key.split(".") if not step.isdigit())


@contextmanager
def _quiet() -> Iterator[None]:
    """The library's load reports would only repeat what is checked here."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
