"""The features of items that are in no dataset. `ask` and `predict` both get them here."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.registry import with_old_defaults
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.annotations import Source
from reelcache.features.captions import STAGE as CAPTIONS
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.user_code import trusted_files
from reelcache.features.store import StageRecord, Store
from reelcache.features.store.commits import changed_settings
from reelcache.features.store.legacy.models import check_models
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.cluster.local import ThisProcess, local_devices
from reelcache.pipelines.extraction.plan import recorded_revisions, stage_records
from reelcache.pipelines.extraction.rows import Extracted, extract_rows
from reelcache.train.loop.machine import find_device
from reelcache.train.runs.folder import Run


class Extraction:
    """How new items get their features. Making one refuses settings that are wrong."""

    def __init__(
        self,
        stages: Mapping[str, Stage],
        engine_settings: Mapping[str, Any],
        device: str = "auto",
        gpus: str | None = None,
    ) -> None:
        """A named `device` does all the work. Otherwise each of the `gpus` extracts."""
        settings_by_stage(engine_settings, stages)
        self.stages, self._settings = stages, engine_settings
        self.device = local_devices(gpus)[0] if device == "auto" else str(find_device(device))
        self._workers = lambda: (
            open_cluster(gpus) if device == "auto" else nullcontext(ThisProcess(self.device))
        )

    @classmethod
    def of_run(
        cls,
        run: Run,
        names: Sequence[str],
        settings: Mapping[str, Any],
        code: Sequence[str | Path],
        gpus: str | None = None,
    ) -> "Extraction":
        """Of the run's stages with these names, and of those that they read."""
        moved, engine_settings = split_settings(settings)
        device = moved.pop("device", "auto")
        return cls(_rebuild_stages(run, names, moved, code), engine_settings, device, gpus)

    def run(self, found: Source, store: Store) -> dict[str, Extracted]:
        return extract_rows(found, self.stages, store, self._workers, self._settings)


def run_warnings(run: Run) -> list[str]:
    return list(run.result["warnings"]) if run.is_finished else ["The run is unfinished."]


def _rebuild_stages(
    run: Run, names: Sequence[str], settings: Mapping[str, Any], code: Sequence[str | Path]
) -> dict[str, Stage]:
    """The stages that made the run's features. Equal fingerprints prove that they are the same."""
    known = run.stages | run.record.upstream
    check_models(run.dataset, known, names)
    records: dict[str, StageRecord] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in known or known[name].origin == "imported":
            raise UsageError(
                f"The run's {name} features were imported, so they cannot be computed for a new "
                "video. "
                + (
                    "`reelcache predict --captions FILE` takes a table of them."
                    if name == CAPTIONS
                    else "Train on a dataset made by `reelcache extract`."
                )
            )
        records[name] = known[name]
        pending += known[name].inputs.keys() - records.keys()
    specs = {n: with_old_defaults(n, _trusted_spec(r, code), r.recipe) for n, r in records.items()}
    for assignment, value in settings.items():
        stage, _, key = assignment.rpartition(".")
        if not stage:
            raise UsageError(
                f"{key} cannot be set here. The settings are batch_size, precision, device, lm, "
                "and STAGE.weights for weights that have moved."
            )
        if stage not in known:
            raise unknown("stage", stage, known)
        if stage in specs:
            specs[stage][key] = str(value)
    own_files = [spec["extractor"] for spec in specs.values() if ":" in spec["extractor"]]
    stages = resolve_stages(specs, recorded_revisions(records.values()), own_code=bool(own_files))
    for name, record in stage_records(stages).items():
        if record.fingerprint != records[name].fingerprint:
            raise UsageError(
                f"{name} here is not the one that the run was trained on: "
                f"{some(changed_settings(records[name], record), 3)}. Name the original weights "
                f"with --set {name}.weights=PATH."
            )
    return stages


def _trusted_spec(record: StageRecord, code: Sequence[str | Path]) -> dict[str, Any]:
    """A run may come from anyone, so an extractor of its own runs only from a file in `code`."""
    file, is_own, name = str(record.recipe.get("extractor")).rpartition(":")
    if is_own:
        [trusted] = trusted_files([(file, str(record.identity.get("source")))], code)
        name = f"{trusted}:{name}"
    return {**record.recipe, "extractor": name}
