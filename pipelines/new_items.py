"""Items that are in no dataset: their features, and the run or zero-shot that answers for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.items import Job, MediaItem, span_of
from reelcache.extract.registry import with_old_defaults
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.annotations import Annotations, Kind, Question, Source, Text
from reelcache.features.captions import STAGE as CAPTIONS
from reelcache.features.captions import TRANSCRIPT
from reelcache.features.common.errors import MediaError, UsageError, some, unknown
from reelcache.features.common.media_files import AUDIO_EXTENSIONS, extension
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.common.user_code import trusted_files
from reelcache.features.datasets import task_of
from reelcache.features.gaps import Gaps, describe_gaps, find_gaps
from reelcache.features.store import StageRecord, Store
from reelcache.features.store.commits import changed_settings
from reelcache.features.store.legacy.models import check_models
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.cluster.local import ThisProcess, local_devices
from reelcache.pipelines.extraction.plan import recorded_revisions, stage_records
from reelcache.pipelines.extraction.rows import Extracted, extract_rows
from reelcache.pipelines.recipes import check_settings, read_recipe, select, with_settings
from reelcache.pipelines.text_embedding import embed_texts
from reelcache.train.data.batches import GivenArray, Stored
from reelcache.train.inference import GivenRows, load_run, prediction_of
from reelcache.train.loop.machine import find_device
from reelcache.train.probe.zero_shot import ZERO_SHOT, has_text_tower, zero_shot_scores
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored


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

    def run(
        self, found: Source, store: Store, stages: Mapping[str, Stage] | None = None
    ) -> dict[str, Extracted]:
        """Of all its stages, or of these in their place."""
        stages = self.stages if stages is None else stages
        settings = {
            k: v for k, v in self._settings.items() if k.rpartition(".")[0] in ("", *stages)
        }
        return extract_rows(found, stages, store, self._workers, settings) if stages else {}

    def rows(self, found: Source) -> dict[str, dict[str, Row | Absent]]:
        """By stage and id. Of a few items, without a store. Any failure raises."""
        from reelcache.extract.engine.pipeline import Engine

        media, questions = found.annotations.media.values(), found.annotations.questions.values()
        items: dict[str, list[MediaItem | Text]] = {
            "media": [MediaItem(m.id, found.files[m.id], {}, m.box, span_of(m)) for m in media],
            "text": [text for question in questions if question.text for text in question.texts],
        }
        rows: dict[str, dict[str, Row | Absent]] = {name: {} for name in self.stages}
        with Engine(self.stages, self.device, len(media), **self._settings) as engine:
            for per, own in items.items():
                wanted = frozenset(name for name, stage in self.stages.items() if stage.per == per)
                jobs = [Job(item, wanted) for item in own if wanted]
                with closing(engine.run(jobs)) as outcomes:
                    for item, stage, result in outcomes:
                        if isinstance(result, Failure):
                            reason = result.reason
                            raise MediaError(f"Cannot compute {stage} of {item.id}: {reason}")
                        rows[stage][item.id] = result
        return rows


class Answerer(ABC):
    """A run, or zero-shot."""

    name: str
    kind: Kind
    classes: Sequence[str]
    stages: Mapping[str, StageRecord]  # that scoring reads
    warnings: list[str]

    def __init__(self, settings: Mapping[str, Any], gpus: str | None) -> None:
        self._settings, engine_settings = split_settings(settings)
        device = self._settings.pop("device", "auto")
        self._extraction = partial(
            Extraction, engine_settings=engine_settings, device=device, gpus=gpus
        )

    @abstractmethod
    def extraction(self, names: Sequence[str]) -> Extraction:
        """Of the stages with these names, and of those that they read."""

    @abstractmethod
    def score(
        self, questions: Sequence[Question], feature: Callable[[str], Stored], device: str
    ) -> tuple[Scored | None, Gaps]:
        """Of the questions that have all their rows, and what the others lack."""

    @abstractmethod
    def predict(self, question: Question, rows: GivenRows, device: str) -> dict[str, Any]:
        """See `Predictor.predict`."""

    def questions(self, annotations: Annotations) -> list[Question]:
        return list(annotations.questions.values())

    def pose(self, question: Question) -> Question:
        return question


class Trained(Answerer):
    def __init__(
        self,
        folder: str | Path,
        settings: Mapping[str, Any],
        code: Sequence[str | Path],
        gpus: str | None = None,
    ) -> None:
        super().__init__(settings, gpus)
        self.run = run = Run.open(folder).with_text_model(self._settings.pop("lm", None))
        self._code, self._predictor = code, load_run(run, code)
        self.name, self.kind, self.classes = run.model, run.kind, run.record.classes
        self.stages = {name: run.stages[name] for name in run.scoring_stages}
        self.warnings = list(
            run.result["warnings"] if run.is_finished else ["The run is unfinished."]
        )

    def extraction(self, names: Sequence[str]) -> Extraction:
        dataset, known = self.run.dataset, self.run.stages | self.run.record.upstream
        return self._extraction(rebuild_stages(dataset, known, names, self._settings, self._code))

    def score(
        self, questions: Sequence[Question], feature: Callable[[str], Stored], device: str
    ) -> tuple[Scored | None, Gaps]:
        plan = self._predictor.plan
        features = {name: feature(name) for name in plan.index}
        whole, gaps = plan.gaps(questions, plan.scoring, features)
        return self._predictor.score(whole, features, device) if whole else None, gaps

    def predict(self, question: Question, rows: GivenRows, device: str) -> dict[str, Any]:
        return self._predictor.predict(question, rows)

    def questions(self, annotations: Annotations) -> list[Question]:
        return self._predictor.model.questions(annotations)

    def pose(self, question: Question) -> Question:
        return self._predictor.model.pose(question)


class ZeroShot(Answerer):
    """It looks at pictures, unless all the files are sounds or settings name only `audio`."""

    def __init__(
        self,
        kind: Kind,
        classes: Sequence[str],
        found: Source,
        settings: Mapping[str, Any],
        gpus: str | None = None,
        fps: float | None = None,
    ) -> None:
        super().__init__(settings, gpus)
        files = [file.video.name for file in found.files.values() if file.video]
        named = {key.partition(".")[0] for key in settings} & {"appearance", "audio"}
        is_sound = bool(files) and AUDIO_EXTENSIONS.issuperset(map(extension, files))
        name = "audio" if is_sound or named == {"audio"} else "appearance"
        specs = {
            "appearance": read_recipe("modern")["appearance"],
            "audio": read_recipe("pacs")["clap"],
        }
        specs = with_settings(specs, self._settings)
        if fps and not any(key.endswith(("fps", "clips", "frames")) for key in settings):
            specs["appearance"]["fps"] = fps
        check_settings(self._settings, specs)
        self._stages = resolve_stages(select(specs, task_of("media"), [name], ZERO_SHOT))
        self.stages = stage_records(self._stages)
        if not has_text_tower(self.stages[name]):
            raise UsageError(
                f"Zero-shot needs a trained model that also reads text, and {specs[name]['model']} "
                f"as {name} is none. Name a SigLIP or CLIP, or for sound a CLAP, with --set "
                f"{name}.model=MODEL."
            )
        self.name, self.kind, self.classes = ZERO_SHOT, kind, classes
        is_boxed = any(media.box for media in found.annotations.media.values())
        self.warnings = ["Zero-shot reads whole frames, and no boxes."] * is_boxed

    def extraction(self, names: Sequence[str]) -> Extraction:
        return self._extraction(self._stages)

    def score(
        self, questions: Sequence[Question], feature: Callable[[str], Stored], device: str
    ) -> tuple[Scored | None, Gaps]:
        [(name, record)] = self.stages.items()
        rows, embed = feature(name), partial(embed_texts, device=device)
        whole, gaps = find_gaps(questions, {name: False}, {name: rows}, self.stages)
        if not whole:
            return None, gaps
        return zero_shot_scores(embed, record, rows, self.kind, whole, self.classes), gaps

    def predict(self, question: Question, rows: GivenRows, device: str) -> dict[str, Any]:
        scored, gaps = self.score([question], lambda name: GivenArray(rows[name], ""), device)
        if not scored:
            raise UsageError(f"Zero-shot cannot answer:\n{describe_gaps(gaps)}")
        return prediction_of(self.kind, scored.candidates(question), scored.scores)


def is_zero_shot(run: str | Path) -> bool:
    """A run in a folder of that name is written ./zero-shot, or given as a `Path`."""
    return run == ZERO_SHOT


def rebuild_stages(
    dataset: str,
    known: Mapping[str, StageRecord],
    names: Sequence[str],
    settings: Mapping[str, Any],
    code: Sequence[str | Path],
) -> dict[str, Stage]:
    """The stages that made a dataset's rows. Equal fingerprints prove that they are the same."""
    check_models(dataset, known, names)
    records: dict[str, StageRecord] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in known or known[name].origin == "imported":
            raise UsageError(
                f"The {name} features were imported, so they cannot be computed for a new "
                "video. "
                + (
                    "`reelcache predict --captions FILE` takes the new items' words."
                    if name in (CAPTIONS, TRANSCRIPT)
                    else "Use a dataset made by `reelcache extract`."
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
                f"{name} here is not the one that {dataset} was extracted with: "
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
