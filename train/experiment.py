"""A model on a dataset: checked, split, trained for each seed, and scored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from reelcache.features.annotations import Question
from reelcache.features.clips import follows_the_video
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.user_code import code_digest
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.gaps import Gaps
from reelcache.features.store import Store
from reelcache.train import leakage, registry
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
    make_splits,
    pooled,
)
from reelcache.train.evaluation import finish
from reelcache.train.folds import cross_validation, default_fold_count
from reelcache.train.inference import Predictor
from reelcache.train.loop.machine import find_device, on_device
from reelcache.train.model import Embed, TrainingData
from reelcache.train.runs import checkpoints
from reelcache.train.runs import folder as runs
from reelcache.train.runs.folder import Run, RunRecord
from reelcache.train.settings import MACHINE_SETTINGS, TrainSettings

_ROW_SETTINGS = {"folds", "train_split", "report_split", "select_split", "holdout"}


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
        embed: Embed | None = None,
    ) -> None:
        self._name, self._store = model, store
        self._data = data = store.dataset(dataset, pin)
        self._model = registry.create_model(model, values, data.annotations.kind)
        self._model.embed = embed
        files = registry.code_files(model)
        self._code = [(str(file.absolute()), code_digest(file)) for file in files]
        self._named, self._format = sorted(values), earlier.format if earlier else runs.FORMAT
        if earlier and earlier.model == model:
            self._inherit(earlier)
        self._device = find_device(self.settings.device)
        task, questions = task_of(data.annotations.kind), self._model.questions(data.annotations)
        answered = list(by_split(labelled(questions)))
        if not earlier:
            self._settle_folds(labelled(questions))
        if self.settings.folds and "holdout" not in self._named:
            self._change({"holdout": 0})
        questions = pooled(questions, self.settings)
        self._model.classes = task.classes(by_split(questions).get(self.settings.train_split, ()))
        questions = task.numbered(questions, self._model.classes)
        report_split = check_roles(questions, self.settings)
        if not task.is_learnable(self._model.classes):
            raise UsageError(
                f"All of {self.settings.train_split} has one answer: nothing can be learned."
            )

        self._plan = plan = self._settled_plan()
        plan.check(model, data, store.location)
        for split in answered if self.settings.folds else [report_split]:
            leakage.refuse_tuned_split(plan.stages, data.annotations, split)
        self.warnings = data.check_rows(plan.stages, refuse=not earlier)
        self.warnings += self._model.warnings(plan.shown)
        self._dropped: dict[str, int] = {}
        self._missing: Gaps = {}
        self._questions = self._complete(questions, report_split)
        self._splits = self._split(report_split, is_new=not earlier)
        if not earlier:
            leakage.refuse_untraceable_tuning(plan.stages, data.annotations)
            derived = self._model.derived_settings(self._splits.train, plan.shown)
            self._change({key: value for key, value in derived.items() if key not in values})
        self.warnings[:0] = leakage.feature_warnings(
            plan.stages, data.annotations, self.settings, report_split
        )
        self._rows = TrainingData(self._model, data, plan, self._splits, self._device)
        plan.check_texts([question for rows in self._splits.scored.values() for question in rows])
        plan.check_texts(self._splits.train if self._splits.folds else self._splits.select)
        self._model.sampling_weights(self._splits.train, data.annotations)
        with on_device(torch.device("cpu")):
            self._model.build(self._rows.shapes, plan.shown)  # it may refuse the rows' shapes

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
            stages=self._plan.stages,
            arrays=self._plan.arrays,
            upstream=upstream_stages(self._data, self._plan.stages),
            scoring_stages=stages_read(self._plan.scoring),
            shapes=self._rows.shapes,
            versions={"torch": torch.__version__, "device": self._device.type},
        )

    def train(self, run: Run) -> None:
        """Take an unfinished run to its end."""
        self._data.protect(run.folder)
        model, rows = self._model, self._rows
        with on_device(self._device, rows.train.describe_longest()):
            if len(run.history) < self.settings.epochs:
                network = model.fit(rows, run.settings["seed"], run)
            else:
                network = model.build(rows.shapes, rows.plan.shown)
            checkpoints.load_best(run, network)
            predictor = Predictor(model, network, rows.plan, rows.shapes, run.kind)
            finish(run, predictor, self._data, self._splits, self._dropped, self.warnings)

    def _change(self, values: Mapping[str, Any]) -> None:
        self._model.settings = self.settings.parse(
            {**self.settings.model_dump(), **values}, "training"
        )

    def _inherit(self, earlier: RunRecord) -> None:
        """What no one named stays as it was, though defaults have changed since."""
        self._model.read_before = frozenset(earlier.stages)
        named = {*self._named, *(earlier.named or ()), *MACHINE_SETTINGS, "seed"}
        before = self.settings.parse(earlier.settings, "the run's").model_dump()
        self._change({key: value for key, value in before.items() if key not in named})

    def _settle_folds(self, rows: Sequence[Question]) -> None:
        """A quick model cross-validates small data, unless the user says which rows do what."""
        is_told = not _ROW_SETTINGS.isdisjoint(self._named)
        is_tuned = any(record.info.get("tuned_on") for record in self._data.stages.values())
        if self._model.prefers_folds and not (is_told or is_tuned):
            self._change({"folds": default_fold_count(rows, self._data)})
        if not self.settings.folds and (published := {row.fold for row in rows} - {""}):
            notify(f"The dataset's fold column goes unused without --folds {len(published)}.")

    def _settled_plan(self) -> InputPlan:
        """A backbone pairs appearance and motion clip by clip, so a fixed one sets the other's."""
        plan = InputPlan.of(self._model, self._data)
        roles = [self.settings.roles.get(role, role) for role in ("appearance", "motion")]
        fixed = [s for s in roles if s in plan.stages and not follows_the_video(plan.stages[s])]
        if self.settings.clips is None and len(fixed) == 1 and set(roles) <= plan.stages.keys():
            self._change({"clips": self._data[fixed[0]].shape[0] or None})
            return InputPlan.of(self._model, self._data)
        return plan

    def _split(self, report_split: str, is_new: bool) -> Splits:
        # A run of format 1 goes on with the slice that it began with, which was made by id.
        split_groups = (
            self._data.split_groups if self._format > 1 else lambda question: question.media
        )
        splits = make_splits(self._questions, self.settings, report_split, split_groups)
        if count := self.settings.folds:
            rows = [row._replace(split=report_split) for row in splits.training]
            folds = cross_validation(rows, count, self._data, self.settings.holdout_seed)
            splits = replace(splits, folds=folds, trained_on="the training folds")
            named = f"{count - 1} of {count} {'published ' * bool(rows[0].fold)}folds"
            trained_on = f"{named} at a time to measure it, and on all {counted(rows)} for use"
            return replace(self._model.adapt_splits(splits), trained_on=trained_on)
        splits = self._model.adapt_splits(splits)
        if splits.select and not can_choose(splits.select, split_groups):
            if is_new and not (self.settings.select_split or "holdout" in self._named):
                self._change({"holdout": 0})
                return make_splits(self._questions, self.settings, report_split, split_groups)
            notify(f"The epoch is chosen on {splits.selected_on}: too few to tell epochs apart.")
        return splits

    def _complete(self, questions: Sequence[Question], report_split: str) -> list[Question]:
        """The questions that have all their features. Gaps that nobody expects stop the run."""
        settings, plan, kept, can_skip = self.settings, self._plan, [], True
        for split, rows in by_split(questions).items():
            inputs = plan.inputs if split == settings.train_split else plan.scoring
            complete, gaps = plan.gaps(rows, inputs, self._data)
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
            data, lacking = self._data.annotations, set().union(*self._missing.values())
            known = filter(dataset_kind(data.kind).is_unreleased, data.media.values())
            if not (can_skip and (settings.skip_missing or lacking <= {m.id for m in known})):
                raise gaps_error(self._dropped, self._missing, can_skip)
            self.warnings.append(dropped_warning(self._dropped, self._missing))
        return kept

    @cached_property
    def _data_digest(self) -> str:
        return self._plan.digest(self._questions, self._data)
