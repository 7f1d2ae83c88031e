"""A model on a dataset: checked, split, loaded once, and trained for each seed."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from reelcache.features.annotations import Question
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.store import Store
from reelcache.train import registry
from reelcache.train.data import coverage
from reelcache.train.data.batches import Batches
from reelcache.train.data.columns import ids_read
from reelcache.train.data.splits import by_split, check_roles, make_splits
from reelcache.train.interface import Network
from reelcache.train.loop.fitting import fit, score
from reelcache.train.loop.machine import feature_budget, find_device, on_device
from reelcache.train.runs import cautions
from reelcache.train.runs import folder as runs
from reelcache.train.runs.checkpoints import load_best
from reelcache.train.runs.folder import Run, RunRecord
from reelcache.train.runs.inference import explain_stored
from reelcache.train.runs.scored import Scored
from reelcache.train.settings import MACHINE_SETTINGS, TrainSettings

_EXPLAINED = 12  # of the worst mistakes, and as many other rows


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
        self._code = [(str(file.absolute()), registry.code_digest(file)) for file in files]
        self._named = sorted(values)
        if earlier and earlier.model == model:
            self._inherit(earlier, values)
        settings = self.settings
        self._device = find_device(settings.device)
        questions = self._model.questions(data.annotations)
        report_split = check_roles(questions, settings)

        offered = coverage.stage_index(data.stages, coverage.array_names(data, data.stages))
        self._inputs = self._model.inputs(offered)
        self._scoring_inputs = coverage.for_scoring(self._inputs)
        coverage.check_stages(model, self._inputs, data, store.location)
        self._stages = {name: data.stages[name] for name in coverage.stages_read(self._inputs)}
        self._arrays = coverage.array_names(data, self._stages)
        self._index = coverage.stage_index(self._stages, self._arrays)
        cautions.refuse_tuned_split(self._stages, data.annotations, report_split)
        self.warnings = [
            *cautions.feature_warnings(self._stages, data.annotations, settings, report_split),
            *self._model.warnings(self._index),
        ]
        self._dropped: dict[str, int] = {}
        self._missing: coverage.Gaps = {}
        self._questions = self._complete(questions, report_split)
        self._splits = make_splits(self._questions, settings, report_split)
        if not earlier:
            derived = self._model.derived_settings(self._splits.train, self._index)
            self._change({key: value for key, value in derived.items() if key not in values})
        self._weights_N = self._model.sampling_weights(self._splits.train, data.annotations)
        self._train = Batches(self._splits.train, self._inputs, data, self._index, self._device)
        self._build(settings.seed)  # a backbone may refuse these shapes

    @property
    def settings(self) -> TrainSettings:
        return self._model.settings

    def _change(self, values: Mapping[str, Any]) -> None:
        self._model.settings = self.settings.parse(self.settings.model_dump() | values, "training")

    def _inherit(self, earlier: RunRecord, values: Mapping[str, Any]) -> None:
        """What no one named stays as it was, though defaults have changed since."""
        named = {*values, *(earlier.named or ()), *MACHINE_SETTINGS, "seed"}
        before = self.settings.parse(earlier.settings, "the run's").model_dump()
        self._change({key: value for key, value in before.items() if key not in named})

    def record(self, seed: int) -> RunRecord:
        return RunRecord(
            model=self._name,
            code=self._code,
            settings={**self.settings.model_dump(mode="json"), "seed": seed},
            named=self._named,
            kind=self._data.annotations.kind,
            store=self._store.location,
            dataset=self._data.name,
            pin=self._data.pin(),
            data_digest=self._data_digest,
            trained_on=self._splits.trained_on,
            selected_on=self._splits.selected_on,
            missing=self._missing,
            stages=self._stages,
            arrays=self._arrays,
            upstream=coverage.upstream_stages(self._data, self._stages),
            scoring_stages=coverage.stages_read(self._scoring_inputs),
            shapes=self._train.shapes,
            versions={"torch": torch.__version__, "device": self._device.type},
        )

    def train(self, run: Run) -> None:
        """Take an unfinished run to its end."""
        settings = self.settings.model_copy(update={"seed": run.settings["seed"]})

        def build() -> Network:
            return self._build(settings.seed).to(self._device)

        with on_device(self._device):
            if len(run.history) < settings.epochs:
                train, rows = self._loaded
                select = partial(self._selection_accuracy, rows) if rows else None
                lengths_N = self._model.batch_lengths(train.questions)
                network, _ = fit(run, build, settings, train, select, self._weights_N, lengths_N)
            else:
                network = build()
            load_best(run, network)
            self._finish(run, network)

    def _selection_accuracy(self, rows: Batches, network: Network) -> float:
        scored = score(network, rows, self._data.annotations.kind, self.settings.batch_size)
        return network.calibrate(scored).accuracy()

    def _build(self, seed: int) -> Network:
        torch.manual_seed(seed)
        return self._model.build(self._train.shapes, self._index)

    def _to_score(self, questions: Sequence[Question]) -> Batches:
        inputs, shapes = self._scoring_inputs, self._train.shapes
        return Batches(questions, inputs, self._data, self._index, self._device, shapes)

    @cached_property
    def _loaded(self) -> tuple[Batches, Batches | None]:
        """The rows that are read every epoch."""
        budget = self._train.keep_on_device(feature_budget(self._device, self.settings.memory_gb))
        if self._train.streamed:
            notify(f"Too large for memory, so streamed: {', '.join(self._train.streamed)}.")
        if not self._splits.select:
            return self._train, None
        select = self._to_score(self._splits.select)
        select.keep_on_device(budget)
        return self._train, select

    def _complete(self, questions: Sequence[Question], report_split: str) -> list[Question]:
        """The questions that have all their features. Gaps stop the run unless told otherwise."""
        settings, kept, can_skip = self.settings, [], True
        for split, rows in by_split(questions).items():
            inputs = self._inputs if split == settings.train_split else self._scoring_inputs
            complete, gaps = coverage.find_gaps(rows, inputs, self._data, self._index)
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
                raise coverage.gaps_error(self._dropped, self._missing, can_skip)
            self.warnings.append(coverage.dropped_warning(self._dropped, self._missing))
        return kept

    @cached_property
    def _data_digest(self) -> str:
        """Unmoved by other stages, and by where the store lies."""
        rows = {}
        for stage, record in self._stages.items():
            keys = self._data.keys(stage)
            ids = (id for question in self._questions for id in ids_read(question, record.per))
            rows[stage] = [record.fingerprint, digest_json([keys.get(id) for id in ids])]
        # Later fields count only where they are set, so that the digests of format 1 hold.
        questions = [[*q[:7], "", *filter(None, q[8:])] for q in self._questions]
        return digest_json([questions, rows])

    def _score(self, network: Network, questions: Sequence[Question]) -> Scored:
        batches = self._to_score(questions)
        return score(network, batches, self._data.annotations.kind, self.settings.batch_size)

    def _finish(self, run: Run, network: Network) -> None:
        splits, annotations = self._splits, self._data.annotations
        scored = {name: self._score(network, rows) for name, rows in splits.scored.items()}
        figures = {}
        for name, rows in scored.items():
            run.write(runs.scores_file(name), rows.to_json(), indent=None)
            self._model.write_predictions(rows, run.folder / runs.PREDICTIONS, name)
            if not cautions.tuned_stage(self._stages, annotations, name):
                figures[name] = rows.summary() | self._model.summarise(network, rows, annotations)
        report = scored[splits.report_split]
        select = self._score(network, splits.select) if splits.select else None
        training = by_split(self._questions)[self.settings.train_split]
        analysis = self._model.analyse(network, report, select, training, annotations)
        run.write(runs.ANALYSIS, analysis)

        spread = range(0, len(report.questions), -(-len(report.questions) // _EXPLAINED))
        shown = [report.questions[row] for row in (*report.worst_mistakes(_EXPLAINED), *spread)]
        shown += [q for q in report.questions if q.id in analysis.get("cases", ())]
        run.write(runs.EXPLANATIONS, explain_stored(run, network, self._inputs, shown, self._data))

        main = figures.pop(splits.report_split)
        result = {
            "model": self._name,
            "seed": run.settings["seed"],
            "split": splits.report_split,
            **main,
            "group_intervals": {group: report.interval(group) for group in main["groups"]},
            "epoch": runs.best_epoch(run.history),
            "selected_on": splits.selected_on,
            "trained_on": splits.trained_on,
            "dropped": self._dropped,
            "warnings": self.warnings,
            "splits": figures,
        }
        run.write(runs.RESULT, result)
