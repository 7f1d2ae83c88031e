"""A model on a dataset: checked, split, trained for each seed, and scored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from reelcache.features.annotations import Question
from reelcache.features.clips import follows_the_video
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.common.user_code import code_digest
from reelcache.features.corrections import check_rows
from reelcache.features.datasets import task_of
from reelcache.features.gaps import Gaps
from reelcache.features.store import Dataset, Store
from reelcache.train import leakage, registry
from reelcache.train.data.batches import Batches
from reelcache.train.data.plan import (
    InputPlan,
    dropped_warning,
    gaps_error,
    stages_read,
    upstream_stages,
)
from reelcache.train.data.splits import (
    Splits,
    by_split,
    can_choose,
    check_roles,
    counted,
    labelled,
    links_in,
    make_folds,
    make_splits,
)
from reelcache.train.evaluation import fit_probe, probe_predictions
from reelcache.train.inference import explain_stored, input_plan, score_stored
from reelcache.train.interface import Input, Network, Shapes
from reelcache.train.leakage import tuned_stage
from reelcache.train.loop.fitting import fit, score
from reelcache.train.loop.machine import feature_budget, find_device, on_device
from reelcache.train.model import Model
from reelcache.train.probe.blend import PREFIX, Blend, probe_part
from reelcache.train.probe.model import Probe
from reelcache.train.results import Evaluator
from reelcache.train.runs import checkpoints
from reelcache.train.runs import folder as files
from reelcache.train.runs import folder as runs
from reelcache.train.runs.folder import Run, RunRecord
from reelcache.train.scored import Scored, joined
from reelcache.train.settings import MACHINE_SETTINGS, TrainSettings


class Experiment:
    """Making one loads no tables and writes nothing, and raises if the call is wrong."""

    def __init__(
        self,
        model: str,
        store: Store,
        dataset: str,
        values: Mapping[str, Any],
        pin: Mapping[str, Any] | None = None,
        earlier: RunRecord | None = None,
    ) -> None:
        self._name, self._store = model, store
        self._data = data = store.dataset(dataset, pin)
        self._model = registry.create_model(model, values, data.annotations.kind)
        files = registry.code_files(model)
        self._code = [(str(file.absolute()), code_digest(file)) for file in files]
        self._named, self._format = sorted(values), earlier.format if earlier else runs.FORMAT
        if earlier and earlier.model == model:
            self._inherit(earlier)
        self._device = find_device(self.settings.device)
        task, questions = task_of(data.annotations.kind), self._model.questions(data.annotations)
        self._model.classes = task.classes(by_split(questions).get(self.settings.train_split, ()))
        questions = task.numbered(questions, self._model.classes)
        report_split = check_roles(questions, self.settings)
        if task.target == "class" and len(self._model.classes) < 2:
            raise UsageError(
                f"All of {self.settings.train_split} has one answer: nothing can be learned."
            )

        self._reading = read = self._settled_reading()
        read.check(model, data, store.location)
        leakage.refuse_tuned_split(read.stages, data.annotations, report_split)
        self.warnings = check_rows(data.name, data.stages, read.stages)
        self.warnings += self._model.warnings(read.shown)
        self._dropped: dict[str, int] = {}
        self._missing: Gaps = {}
        self._questions = self._complete(questions, report_split)
        self._splits = self._split(report_split, is_new=not earlier)
        if not earlier:
            leakage.refuse_untraceable_tuning(read.stages, data.annotations)
            derived = self._model.derived_settings(self._splits.train, read.shown)
            self._change({key: value for key, value in derived.items() if key not in values})
        self.warnings[:0] = leakage.feature_warnings(
            read.stages, data.annotations, self.settings, report_split
        )
        self._trainer = Trainer(self._model, data, read, self._splits, self._device)

    @property
    def settings(self) -> TrainSettings:
        return self._model.settings

    def record(self, seed: int) -> RunRecord:
        return RunRecord(
            format=self._format,
            model=self._name,
            code=self._code,
            settings={**self.settings.model_dump(mode="json"), "seed": seed},
            named=self._named,
            kind=self._data.annotations.kind,
            classes=tuple(self._model.classes),
            store=self._store.location,
            dataset=self._data.name,
            pin=self._data.pin(),
            data_digest=self._data_digest,
            trained_on=self._splits.trained_on,
            selected_on=self._splits.selected_on,
            missing=self._missing,
            stages=self._reading.stages,
            arrays=self._reading.arrays,
            upstream=upstream_stages(self._data, self._reading.stages),
            scoring_stages=stages_read(self._reading.scoring),
            shapes=self._trainer.shapes,
            versions={"torch": torch.__version__, "device": self._device.type},
        )

    def train(self, run: Run) -> None:
        """Take an unfinished run to its end."""
        self._data.protect(run.folder)
        network = self._trainer.train(run)
        with on_device(self._device):
            finish(
                run, self._model, network, self._data, self._splits, self._dropped, self.warnings
            )

    def _change(self, values: Mapping[str, Any]) -> None:
        self._model.settings = self.settings.parse(
            {**self.settings.model_dump(), **values}, "training"
        )

    def _inherit(self, earlier: RunRecord) -> None:
        """What no one named stays as it was, though defaults have changed since."""
        named = {*self._named, *(earlier.named or ()), *MACHINE_SETTINGS, "seed"}
        before = self.settings.parse(earlier.settings, "the run's").model_dump()
        self._change({key: value for key, value in before.items() if key not in named})

    def _settled_reading(self) -> InputPlan:
        """A backbone pairs appearance and motion clip by clip, so a fixed one sets the other's."""
        read = InputPlan.of(self._model, self._data)
        roles = [self.settings.roles.get(role, role) for role in ("appearance", "motion")]
        fixed = [s for s in roles if s in read.stages and not follows_the_video(read.stages[s])]
        if self.settings.clips is None and len(fixed) == 1 and set(roles) <= read.stages.keys():
            self._change({"clips": self._data[fixed[0]].shape[0] or None})
            return InputPlan.of(self._model, self._data)
        return read

    def _split(self, report_split: str, is_new: bool) -> Splits:
        # A run of format 1 goes on with the slice that it began with, which was made by id.
        links = links_in(self._data) if self._format > 1 else lambda question: question.media
        splits = make_splits(self._questions, self.settings, report_split, links)
        if isinstance(self._model, Probe):
            return replace(
                splits,
                select=[],
                selected_on=f"cross-validation by video within {splits.trained_on}",
            )
        if splits.select and not can_choose(splits.select, links):
            if is_new and not (self.settings.select_split or "holdout" in self._named):
                self._change({"holdout": 0})
                return make_splits(self._questions, self.settings, report_split, links)
            notify(f"The epoch is chosen on {splits.selected_on}: too few to tell epochs apart.")
        return splits

    def _complete(self, questions: Sequence[Question], report_split: str) -> list[Question]:
        """The questions that have all their features. Gaps stop the run unless told otherwise."""
        settings, read, kept, can_skip = self.settings, self._reading, [], True
        for split, rows in by_split(questions).items():
            inputs = read.inputs if split == settings.train_split else read.scoring
            complete, gaps = read.gaps(rows, inputs, self._data)
            kept += complete
            has_role = split in (settings.train_split, settings.select_split, report_split)
            if not complete and not has_role:
                self.warnings.append(f"The {split} split has no features, and is left out.")
            elif gaps:
                can_skip &= bool(complete)
                self._dropped[split] = len(rows) - len(complete)
                for stage, reasons in gaps.items():
                    self._missing.setdefault(stage, {}).update(reasons)
        if self._dropped:
            if not (can_skip and settings.skip_missing):
                raise gaps_error(self._dropped, self._missing, can_skip)
            self.warnings.append(dropped_warning(self._dropped, self._missing))
        return kept

    @cached_property
    def _data_digest(self) -> str:
        return self._reading.digest(self._questions, self._data)


_CPU = torch.device("cpu")
_TRIALS = 2  # each on half of the rows, so that together they cost one run


class Trainer:
    """Making one loads no tables, and raises if the model refuses the rows' shapes."""

    def __init__(
        self, model: Model, data: Dataset, reading: InputPlan, splits: Splits, device: torch.device
    ) -> None:
        self._model, self._data, self._reading, self._splits = model, data, reading, splits
        self._device, self._links = device, links_in(data)
        own = {name: spec for name, spec in reading.inputs.items() if not name.startswith(PREFIX)}
        blended = probe_part(reading.inputs)
        self._train = self._rows(splits.train, own, device)
        self._blended = self._rows(splits.training, blended, _CPU)
        self.shapes = self._train.shapes | {PREFIX + n: self._blended.shapes[n] for n in blended}
        self._weights_N = model.sampling_weights(splits.train, data.annotations)
        with on_device(_CPU):
            self._needs_trials = self._build(model.settings.seed).calibrates and not splits.select

    def train(self, run: Run) -> Network:
        """Train the epochs that `run` lacks. Returns the network at the best one."""
        settings = self._model.settings.model_copy(update={"seed": run.settings["seed"]})
        with on_device(self._device, self._train.describe_longest()):
            if len(run.history) == settings.epochs:
                network = self._build(settings.seed).to(self._device)
            elif isinstance(self._model, Probe):
                network = fit_probe(run, self._build(settings.seed), self._loaded[0], self._links)
            else:
                select = self._selection_accuracy if self._splits.select else None
                build = partial(self._calibrated, run, settings)
                train, weights_N = self._loaded[0], self._weights_N
                network, _ = fit(run, build, settings, train, select, weights_N, self._lengths_N)
            checkpoints.load_best(run, network)
        return network

    def _build(self, seed: int) -> Network:
        torch.manual_seed(seed)
        return self._model.build(self.shapes, self._reading.shown)

    def _with_probe(self, seed: int, kept_N: Array | None = None) -> Network:
        """A new network, with any probe in it fitted to the kept rows."""
        network = self._build(seed)
        for part in network.children():
            if isinstance(part, Blend):
                part.probe.solve(self._blended, self._links, kept_N)
        return network.to(self._device)

    def _calibrated(self, run: Run, settings: TrainSettings) -> Network:
        """The network before its first step. Without selecting rows, trial runs calibrate it."""
        if checkpoints.can_resume(run):  # the checkpoint holds all this
            return self._build(settings.seed).to(self._device)
        links = list(map(self._links, self._splits.train)) if self._needs_trials else []
        trials = [self._trial(settings, *rows) for rows in make_folds(links, _TRIALS)]
        network = self._with_probe(settings.seed)
        if trials:
            network.calibrate(joined(trials))
        return network

    def _trial(self, settings: TrainSettings, kept_N: Array, held_N: Array) -> Scored:
        """The held rows, as scored by a network that trained on the kept ones."""
        train = self._loaded[0]
        count = len(train.questions)
        notify(f"A trial run on {len(kept_N):,} of the {counted(train.questions)}.")
        weights_N = np.zeros(count)
        weights_N[kept_N] = 1 if self._weights_N is None else self._weights_N[kept_N]
        # An epoch makes as many draws as there are rows in all.
        epochs = max(1, round(settings.epochs * len(kept_N) / count))
        shorter = settings.model_copy(update={"epochs": epochs})
        build = partial(self._with_probe, settings.seed, kept_N)
        network, _ = fit(None, build, shorter, train, None, weights_N, self._lengths_N)
        return self._score(network, self._to_score([train.questions[row] for row in held_N]))

    def _selection_accuracy(self, network: Network) -> float:
        assert self._loaded[1]
        scored = self._score(network, self._loaded[1])
        if "probe" in scored.outputs and self._model.settings.select_split is None:
            scored = replace(scored, outputs={**scored.outputs, "probe": self._unseen_by_probe_NK})
        return network.calibrate(scored).accuracy()

    @cached_property
    def _unseen_by_probe_NK(self) -> Array:
        """A blend's probe is fitted to the held-out slice too. These scores are a second one's."""
        probe = Blend(self._data.annotations.kind, self.shapes).probe
        stepped = {question.id for question in self._splits.train}
        kept_N = np.flatnonzero([question.id in stepped for question in self._splits.training])
        probe.solve(self._blended, self._links, kept_N)
        inputs, shapes = probe_part(self._reading.inputs), self._blended.shapes
        rows = self._rows(self._splits.select, inputs, _CPU, shapes)
        return self._score(probe, rows).outputs["scores"]

    def _score(self, network: Network, rows: Batches) -> Scored:
        kind, batch_size = self._data.annotations.kind, self._model.settings.batch_size
        return score(network, rows, kind, batch_size, self._model.batch_lengths(rows.questions))

    @cached_property
    def _lengths_N(self) -> Array | None:
        return self._model.batch_lengths(self._splits.train)

    @cached_property
    def _loaded(self) -> tuple[Batches, Batches | None]:
        """The rows that are read every epoch."""
        budget = feature_budget(self._device, self._model.settings.memory_gb)
        budget = self._train.keep_on_device(budget)
        if self._train.streamed:
            notify(f"Too large for memory, so streamed: {', '.join(self._train.streamed)}.")
        if not self._splits.select:
            return self._train, None
        select = self._to_score(self._splits.select)
        select.keep_on_device(budget)
        return self._train, select

    def _to_score(self, questions: Sequence[Question]) -> Batches:
        return self._rows(questions, self._reading.scoring, self._device, self.shapes)

    def _rows(
        self,
        questions: Sequence[Question],
        inputs: Mapping[str, Input],
        device: torch.device,
        shapes: Shapes | None = None,
    ) -> Batches:
        index, classes = self._reading.index, self._model.classes
        return Batches(questions, inputs, self._data, index, device, shapes, classes)


_EXPLAINED = 12  # of the worst mistakes, and as many other rows


def finish(
    run: Run,
    model: Model,
    network: Network,
    data: Dataset,
    splits: Splits,
    dropped: Mapping[str, int],
    warnings: Sequence[str],
) -> None:
    annotations, device = data.annotations, model.settings.device
    judged = [split for split in splits.scored if not tuned_stage(run.stages, annotations, split)]
    asked = [question for split in judged for question in labelled(splits.scored[split])]
    probe = probe_predictions(model, data, splits.training, asked)
    run.write(files.PROBE_PREDICTIONS, probe, indent=None)
    judge, figures = Evaluator(run, splits.training, links_in(data), probe), {}
    for split, questions in splits.scored.items():
        scored = score_stored(run, model, network, questions, data, device)
        run.write(files.scores_file(split), scored.to_json(), indent=None)
        run.write_predictions(scored, split)
        if split in judged:
            figures[split] = judge.figures(scored) | model.summarise(network, scored, annotations)
        if split == splits.report_split:
            report = scored
    select = (
        score_stored(run, model, network, splits.select, data, device) if splits.select else None
    )
    analysis = model.analyse(network, report, select, splits.training, annotations)
    run.write(files.ANALYSIS, analysis)

    spread = range(0, len(report.questions), -(-len(report.questions) // _EXPLAINED))
    shown = [report.questions[row] for row in (*report.worst_mistakes(_EXPLAINED), *spread)]
    shown += [q for q in report.questions if q.id in analysis.get("cases", ())]
    run.write(files.EXPLANATIONS, explain_stored(run, network, input_plan(run, model), shown, data))

    main = figures.pop(splits.report_split)
    result = judge.result(splits.report_split, main, dropped, warnings)
    intervals = {group: report.interval(group) for group in main["groups"]}
    run.write(files.RESULT, result | {"group_intervals": intervals, "splits": figures})
