"""Settings that decide how fast a stage runs. No fingerprint holds them. Imports without torch."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from pydantic import NonNegativeFloat, PositiveInt

from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.settings import Settings


class EngineSettings(Settings):
    """What is left open follows the device."""

    batch_size: PositiveInt | None = None
    """How many frames, clips, windows or texts go through the network at once."""
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """The type to compute in; `auto` takes a half type where it is faster and agrees."""
    compile_after: NonNegativeFloat | None = None
    """How many seconds a network works before it is compiled."""


class _Stage(Protocol):
    @property
    def recipe(self) -> Mapping[str, Any]: ...


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys of `--set` that are the recipe's, and those that are the engine's."""
    ours = {key for key in settings if key.rpartition(".")[2] in EngineSettings.model_fields}
    return (
        {key: value for key, value in settings.items() if key not in ours},
        {key: value for key, value in settings.items() if key in ours},
    )


def settings_by_stage(
    settings: Mapping[str, Any], stages: Mapping[str, _Stage]
) -> dict[str, EngineSettings]:
    """A key is `stage.key`, or a bare key for every stage."""
    values: dict[str, dict[str, Any]] = {name: {} for name in stages}
    for assignment in sorted(settings, key=len):
        target, _, key = assignment.rpartition(".")
        if target and target not in stages:
            raise unknown("stage", target, stages)
        for name in [target] if target else stages:
            if key in stages[name].recipe:
                raise UsageError(
                    f"{key} is a setting of reelcache's and of the extractor of {name}. "
                    "Give the extractor's in the recipe file, or rename it."
                )
            values[name][key] = settings[assignment]
    return {name: EngineSettings.parse(given, name) for name, given in values.items()}
