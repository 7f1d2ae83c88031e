"""What reproducing a paper on one source consists of. Making a plan writes nothing."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.extract.engine.settings import split_settings
from reelcache.features.annotations import Annotations, Kind, Source
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.settings import Settings
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.weights.library import RANDOM
from reelcache.pipelines import recipes
from reelcache.pipelines.sweep.file import Sweep, Trial, folder_name, read_sweep
from reelcache.train.settings import MACHINE_SETTINGS


class Benchmark(NamedTuple):
    paper: str
    recipe: str
    home: str  # has or links the annotations and the videos
    layout: str
    questions: int  # as published
    tables: Mapping[str, str]  # the paper's, each with its sweep
    further: Mapping[str, str]  # those that run only when they are named


BENCHMARKS = {
    "nextqa": Benchmark(
        paper="mcr",
        recipe="mcr",
        home="github.com/doc-doc/NExT-QA",
        layout="train.csv, val.csv and test.csv",
        questions=47_692,
        tables={"2": "mcr-table2"},
        further={},
    ),
    "causal-vidqa": Benchmark(
        paper="mcr",
        recipe="mcr",
        home="github.com/bcmi/Causal-VidQA",
        layout="split/ and QA/",
        questions=161_400,
        tables={number: f"mcr-table{number}" for number in "134"},
        further={name: f"mcr-{name}" for name in ("lambda", "losses")},
    ),
    "pacs": Benchmark(
        paper="cf-pacr",
        recipe="pacs",
        home="github.com/samuelyu2002/PACS",
        layout="json/",
        questions=17_749,
        tables={f"{n}-{t}": f"pacs-table{n}-{t}" for n in "12" for t in ("qa", "material")},
        further={"loss-weights": "pacs-loss-weights"},
    ),
}
# These need no other stage, and so no checkpoint that has to be fetched by hand.
_FEWER_STAGES = dict.fromkeys(("2-qa", "2-material"), ("clip_image", "clip_text", "audioclip"))
_TUNED_TEXT = "nextqa"  # its published text features come from a BERT that was tuned on it
_TAGS = ("visual_feature/ROI_text.h5", "data/visual_feature/ROI_text.h5")
GLOVE, TUNE = "glove", "tune"  # `--set` names these as it does stages


class _Switches(Settings):
    """The settings of training that the plan follows too."""

    skip_missing: bool = False
    link_all_words: bool = False


class Features(NamedTuple):
    """One dataset of the store."""

    label: str
    recipe: str
    stages: Sequence[str]
    settings: Mapping[str, Any]  # of `extract`

    @property
    def specs(self) -> dict[str, recipes.Spec]:
        settings = split_settings(self.settings)[0]
        return recipes.load_for_any_source(self.recipe, self.stages, settings)

    def name_of(self, stage: str) -> str:
        """As `--set` names it."""
        return GLOVE if stage == "text" and self.label.endswith(GLOVE) else stage


@dataclass(frozen=True)
class Plan:
    kind: Kind
    sweeps: Mapping[str, Sweep]  # by table; a row's dataset is a label of `features`
    features: Mapping[str, Features]
    tuning: Mapping[str, Any] | None  # its settings, if the text encoder is to be tuned
    tags: Path | None
    skips_missing: bool
    source: Source | None = None  # just the questions that are used
    lacking: Sequence[str] = ()  # their items that have no video
    is_cut: bool = False  # by --items or skip_missing

    @property
    def runs(self) -> list[tuple[Trial, int]]:
        pairs = ((r, seed) for s in self.sweeps.values() for r in s.rows for seed in s.seeds)
        return list({(row.folder, seed): (row, seed) for row, seed in pairs}.values())

    def encoder(self, out: Path) -> Path:
        """The tuned one's folder, which is named after all that decides its weights."""
        training = self.source.annotations.split("train") if self.source else []
        learned = [(q.id, q.text, q.choices, q.answer) for q in training]
        return out / "encoders" / digest_json([learned, _decisive(self.tuning or {})])[:8]

    def with_encoder(self, folder: Path) -> "Plan":
        """The plan that is left once the text encoder is tuned."""
        features = {
            label: each._replace(settings={**each.settings, "text.weights": str(folder)})
            for label, each in self.features.items()
        }
        return replace(self, features=features, tuning=None)

    def on_datasets(self, names: Mapping[str, str]) -> list[Sweep]:
        """The sweeps, given the name that each of `features` has in the store."""
        return [
            replace(sweep, rows=[_on_dataset(row, names[row.dataset]) for row in sweep.rows])
            for sweep in self.sweeps.values()
        ]


def kinds_of(paper: str) -> list[Kind]:
    if not (kinds := [kind for kind, each in BENCHMARKS.items() if each.paper == paper]):
        raise unknown("paper", paper, {each.paper for each in BENCHMARKS.values()})
    return kinds


def tables_of(kind: Kind, asked: Sequence[str]) -> dict[str, str]:
    """Their sweeps. A number stands for all the parts of that table."""
    benchmark = BENCHMARKS[kind]
    known = {**benchmark.tables, **benchmark.further}
    names = {name: {name, name.partition("-")[0], "all"} for name in known}
    for name in sorted(set(asked).difference(*names.values())):
        for other in kinds_of(benchmark.paper):
            if name in (*BENCHMARKS[other].tables, *BENCHMARKS[other].further):
                raise UsageError(
                    f"Table {name} is of {dataset_kind(other).title}, so give its folder as "
                    f"SOURCE. {dataset_kind(kind).title} gives: {some(known, 9)}."
                )
        raise unknown("table", name, [*known, "all"])
    return {n: known[n] for n in known if names[n] & set(asked)} or dict(benchmark.tables)


def make_plan(
    kind: Kind, path: Path, tables: Sequence[str], seeds: int | None, settings: Mapping[str, Any]
) -> Plan:
    """All but the questions. A setting with a dot is a stage's, and any other is training's."""
    recipe, task = BENCHMARKS[kind].recipe, task_of(kind)
    training = {key: value for key, value in settings.items() if "." not in key}
    staged = {key: value for key, value in settings.items() if "." in key}
    specs = recipes.read_recipe(recipe)
    own = {k: v for k, v in staged.items() if k.partition(".")[0] not in (GLOVE, TUNE)}
    recipes.check_settings(split_settings(own)[0], recipes.with_settings(specs, own))
    for key in own:
        if key.partition(".")[0] not in specs:
            raise unknown("stage", key.partition(".")[0], [*specs, GLOVE, TUNE])
    tuning = _part(staged, TUNE)
    is_tuned = kind == _TUNED_TEXT and "text.weights" not in staged
    if tuning and not is_tuned:
        raise UsageError(
            f"--set {TUNE}.{min(tuning)} has no use: only NExT-QA's text encoder is tuned, and "
            "only if text.weights names none."
        )
    if "model" in tuning:
        raise UsageError(f"To tune another text encoder, give text.model in place of {TUNE}.model.")
    told = {key: training[key] for key in training.keys() & _Switches.model_fields}
    switches = _Switches.parse(told, "training")
    reads_parses = "parses" in specs and not switches.link_all_words
    stages = [*recipes.scheduled(specs, task), *["parses"] * reads_parses]

    sweeps, features = {}, {}
    for table, name in tables_of(kind, tables).items():
        sweep, used = read_sweep(name, overrides=training), set[str]()
        rows = [
            _on_dataset(row, row.dataset + "-clip" * (table in _FEWER_STAGES)) for row in sweep.rows
        ]
        for label in dict.fromkeys(row.dataset for row in rows):
            each = Features(label, recipe, _FEWER_STAGES.get(table, stages), {})
            parts = {stage: _part(staged, each.name_of(stage)) for stage in each.stages}
            given = {f"{s}.{key}": v for s, part in parts.items() for key, v in part.items()}
            glove = {"text.model": GLOVE} if label.endswith(GLOVE) else {}
            features[label] = each._replace(settings=glove | given)
            used |= {TUNE, *map(each.name_of, each.stages)}
        applied = {k: v for k, v in staged.items() if k.partition(".")[0] in used}
        caveats = _departures(applied, training)
        if seeds is not None and seeds < len(sweep.seeds):
            caveats.append(f"It has {seeds} of the table's {len(sweep.seeds)} seeds.")
        chosen = sweep.seeds if seeds is None else list(range(seeds))
        sweeps[table] = replace(sweep, rows=rows, seeds=chosen, caveats=tuple(caveats))

    base = {"model": str(staged.get("text.model", specs["text"]["model"]))}
    tags = max((path / name for name in _TAGS), key=Path.is_file)
    return Plan(
        kind,
        sweeps,
        features,
        tuning | base if is_tuned else None,
        tags if kind == "causal-vidqa" else None,
        switches.skip_missing,
    )


def with_questions(plan: Plan, source: Source, items: int | None) -> Plan:
    """The plan for those of the source's questions that are used. Each table says which not."""
    whole, caveats, note = source.annotations, [], ""
    lacking = {id for id in whole.media if not (id in source.files and source.files[id].video)}
    if (count := len(whole.questions)) != (published := BENCHMARKS[plan.kind].questions):
        caveats.append(f"The source has {count:,} questions, and the published one {published:,}.")
    used = whole
    if known := {id for id in lacking if dataset_kind(whole.kind).is_unreleased(whole.media[id])}:
        used = _on_media(whole, whole.media.keys() - known)
        note = (
            f" PACS names no video for {len(known):,} of its objects, so the questions on them "
            f"are left out: {_tally(whole, used)}."
        )
    complete = used
    if plan.skips_missing and (lost := lacking - known):
        used = _on_media(used, used.media.keys() - lost)
        caveats.append(
            f"{len(lost):,} videos are missing, with {_tally(complete, used)} questions."
        )
    if items is not None and len((first := _first_items(used, items)).media) < len(used.media):
        used = first
        caveats.append(f"It has at most {items:,} videos of each split.")
    files = {id: source.files[id] for id in used.media if id in source.files}
    others = {id: cells for id, cells in source.others.items() if id in used.questions}
    sweeps = {
        table: replace(sweep, note=sweep.note.strip() + note, caveats=(*caveats, *sweep.caveats))
        for table, sweep in plan.sweeps.items()
    }
    source = replace(source, annotations=used, files=files, others=others, notes=())
    needed = sorted(lacking & used.media.keys())
    return replace(plan, sweeps=sweeps, source=source, lacking=needed, is_cut=used is not complete)


def _part(settings: Mapping[str, Any], owner: str) -> dict[str, Any]:
    parts = ((*key.split(".", 1), value) for key, value in settings.items())
    return {key: value for name, key, value in parts if name == owner}


def _decisive(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that decide a result, spelled alike from Python and from the command line."""
    return {k: str(v) for k, v in settings.items() if k.rpartition(".")[2] not in MACHINE_SETTINGS}


def _on_dataset(row: Trial, dataset: str) -> Trial:
    """Rows that train the same share a folder, whatever their tables call them."""
    folder = folder_name(row.model, [row.model, dataset, _decisive(row.settings)], digits=8)
    return replace(row, dataset=dataset, folder=folder)


def _departures(staged: Mapping[str, Any], training: Mapping[str, Any]) -> list[str]:
    """A file of weights is taken for the published one, except where the text's is to be tuned."""
    tuning = {k: v for k, v in staged.items() if k.startswith(f"{TUNE}.")}
    changed = _decisive({**split_settings(staged)[0], **tuning, **training})
    weights = {k.partition(".")[0]: v for k, v in changed.items() if k.endswith(".weights")}
    random = [stage for stage, value in weights.items() if value == RANDOM]
    words = [
        f"{key}={Path(value).name if value.startswith('/') else value}"
        for key, value in sorted(changed.items())
        if not key.endswith(".weights") or (key == "text.weights" and value != RANDOM)
    ]
    return [
        *[f"The weights of {some(random, 9)} are seeded, not trained."] * bool(random),
        *[f"Settings are changed: {', '.join(words)}."] * bool(words),
    ]


def _on_media(annotations: Annotations, ids: Collection[str]) -> Annotations:
    """The questions that ask about these items alone."""
    questions = {id: q for id, q in annotations.questions.items() if all(m in ids for m in q.media)}
    media = {id: annotations.media[id] for q in questions.values() for id in q.media}
    return replace(annotations, media=media, questions=questions)


def _first_items(annotations: Annotations, count: int) -> Annotations:
    """In the order of the questions, so that a pair of objects is taken whole."""
    taken: dict[str, set[str]] = {}
    for question in annotations.questions.values():
        ids = taken.setdefault(question.split, set())
        if len(ids) + len(set(question.media) - ids) <= count:
            ids.update(question.media)
    return _on_media(annotations, set().union(*taken.values()))


def _tally(before: Annotations, after: Annotations) -> str:
    lost = Counter(q.split for id, q in before.questions.items() if id not in after.questions)
    return ", ".join(f"{count:,} {split}" for split, count in lost.items())
