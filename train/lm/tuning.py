"""`lm` without evidence, to tune a text stage's encoder on a dataset's questions."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.weights.transformers_files import TUNING_FILE, load_companion
from reelcache.train.data.batches import Batches
from reelcache.train.interface import Network
from reelcache.train.lm import pretrained
from reelcache.train.lm.models import LM, LMSettings
from reelcache.train.loop.fitting import fit, score
from reelcache.train.loop.machine import feature_budget, find_device, on_device
from reelcache.train.videoqa.models import VideoQA

# The text stage encodes each candidate with its own copy of the question, so tuning does too.
_FIXED = {"evidence": (), "share_context": False, "contrast": 0}
DEFAULTS = {"epochs": 3, "dropout_scale": 1}
_SCHEDULE = ("epochs", "batch_size", "lr", "warmup", "weight_decay")
RECORDED = (*_SCHEDULE, "max_tokens", "lora", "seed", "prefix")
SETTABLE = (*RECORDED, "dropout_scale", "device", "precision")


def named_settings(name: str, kind: Kind, values: Mapping[str, Any]) -> LMSettings:
    """Without those that follow the model and the data, and so without any download."""
    if stray := next((key for key in values if key not in SETTABLE), None):
        raise unknown("tune-text setting", stray, SETTABLE)
    given = LM.defaults(kind, None) | DEFAULTS | _FIXED | {"lm": name} | dict(values)
    return LMSettings.parse(given, "tune-text")


class TextTuning:
    """Making one checks the call, and trains nothing."""

    def __init__(
        self, name: str, kind: Kind, training: Sequence[Question], values: Mapping[str, Any]
    ) -> None:
        named = named_settings(name, kind, values)
        derived = pretrained.derived_settings(named, len(training), named.batch_size)
        self.settings = named.parse(derived | named.model_dump(exclude_unset=True), "tune-text")
        self._weights = pretrained.locate(self.settings)
        config = self._weights.json("config.json")
        if config.get("is_encoder_decoder") or "text_config" in config:
            raise UsageError(f"{name!r} is more than a text encoder. Choose another --model.")
        self.earlier = self._weights.json(TUNING_FILE)  # what the model was tuned on before
        self._kind, self._training = kind, training
        self._model = VideoQA(None, LM, self.settings, kind)
        self._device = find_device(self.settings.device)

    def fit(self) -> list[float]:
        """Train for the set number of epochs, selecting nothing. Returns each epoch's loss."""
        train = self._batches(self._training)

        def build() -> Network:
            torch.manual_seed(self.settings.seed)
            return self._model.build(train.shapes, {}).to(self._device)

        lengths_N = self._model.batch_lengths(self._training)
        with on_device(self._device):
            self._network, history = fit(None, build, self.settings, train, lengths_N=lengths_N)
        return [epoch["loss"] for epoch in history]

    def predict(self, questions: Sequence[Question]) -> Mapping[str, int]:
        with on_device(self._device):
            batches = self._batches(questions)
            return score(self._network, batches, self._kind, self.settings.batch_size).predictions

    def save(self, folder: Path) -> None:
        """As an ordinary transformers model. Any adapters are merged into it."""
        from transformers import AutoTokenizer, logging

        logging.disable_progress_bar()
        encoder: Any = self._network.get_submodule("backbone.reader.model")
        (encoder.merge_and_unload() if self.settings.lora else encoder).save_pretrained(folder)
        load_companion(AutoTokenizer, self._weights).save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # written for their owner's eyes alone
            shutil.copymode(folder / "config.json", weights)

    def _batches(self, questions: Sequence[Question]) -> Batches:
        batches = Batches(questions, self._model.inputs({}), {}, {}, self._device)
        batches.keep_on_device(feature_budget(self._device, None))
        return batches
