"""Runs stages fused: one decode for all of them, ahead of the models, in batches across items."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from typing import Any, Self

import torch

from reelcache.extract.engine.device import Transfers, habits_of
from reelcache.extract.engine.intake import Intake, Step, Work
from reelcache.extract.engine.loaded_stage import LoadedStage
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import settings_by_stage
from reelcache.extract.extractor import Sample
from reelcache.extract.items import Job, MediaItem, Outcome, Result
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.stages import Stage
from reelcache.features.common.rows import Absent, Failure

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "av", "decord", "detectron2", "spacy")


class Engine:
    def __init__(
        self,
        stages: Mapping[str, Stage],
        device: str | torch.device = "cpu",
        decoders: int | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those of `EngineSettings`, as `key` or `stage.key`."""
        self.stages, self.device = stages, torch.device(device)
        self.waits = {"decoding": 0.0, "models": 0.0}  # seconds
        self._settings, self._habits = settings_by_stage(settings, stages), habits_of(self.device)
        self._pool = DecoderPool(decoders, allocate=Transfers(self.device).host_buffer)
        self._loaded: dict[str, LoadedStage] = {}
        self._made_of_pieces = {
            name
            for name, stage in stages.items()
            if stage.inputs
            and all(stages[source].recipe.get("fps") for source in stage.inputs)
            and stage.extractor().takes_raw_rows
        }
        self._needs = cache(self._work_out_needs)

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        """One outcome for each wanted stage of each job, as they become ready."""
        with closing(self.run_in_lots(jobs)) as lots:
            yield from chain.from_iterable(lots)

    def run_in_lots(self, jobs: Iterable[Job]) -> Generator[list[Outcome], None, None]:
        """The same, one stage of one wave at a time. Jobs are pulled a bounded number ahead."""
        with ExitStack() as stack:
            if self._habits.host_threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._habits.host_threads)
            steps = stack.enter_context(closing(Intake(self._pool).steps(map(self._start, jobs))))
            while wave := self._next_wave(steps):
                for name in self.stages:
                    with self._timed("models"):
                        outcomes = self._run_stage(name, [s for s in wave if name in s.work.stages])
                    if outcomes:
                        yield outcomes
                del wave  # its frames' memory serves the next

    def provenance(self, stage: str) -> dict[str, Any]:
        """How a stage's rows were computed, beyond what its fingerprint holds."""
        on_gpu = self.device.type == "cuda"
        facts: dict[str, Any] = {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else self.device.type,
            "libraries": _library_versions(),
        }
        for runner in self._loaded[stage].runtime.runners if stage in self._loaded else ():
            facts |= {"precision": runner.fast.precision, "batch_size": runner.batch_size}
        return facts

    def close(self) -> None:
        self._pool.close()
        self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, job: Job) -> Work:
        stages, usable = self._needs(job.wanted, frozenset(job.known))
        work = Work(job, stages, {name: job.known[name] for name in usable})
        for name in stages:
            loaded = self._load(name)
            if not (loaded.request and isinstance(job.item, MediaItem)):
                continue
            if path := job.item.file(loaded.extractor.reads):
                work.requests[name] = path, replace(loaded.request, span=job.item.span)
        return work

    def _work_out_needs(
        self, wanted: frozenset[str], known: frozenset[str]
    ) -> tuple[list[str], set[str]]:
        """The stages to compute, in order, and the known rows that spare computing others."""
        needed, used = set(wanted), set[str]()
        for name, stage in reversed(list(self.stages.items())):
            if name in needed:
                usable = known.intersection(
                    () if name in self._made_of_pieces else stage.stored_inputs
                )
                used |= usable
                needed |= set(stage.inputs) - usable
        return [name for name in self.stages if name in needed], used

    def _load(self, name: str) -> LoadedStage:
        if name not in self._loaded:
            stage = self.stages[name]
            runtime = Runtime(name, self.device, self._settings[name], "source" in stage.identity)
            with self._timed("decoding", sign=-1):  # it happens while a wave is being filled
                self._loaded[name] = LoadedStage(stage, runtime)
        return self._loaded[name]

    def _next_wave(self, steps: Iterator[Step]) -> list[Step]:
        wave: list[Step] = []
        media = size = 0
        with self._timed("decoding"):
            for step in steps:
                wave.append(step)
                if isinstance(step.work.job.item, MediaItem):
                    media, size = media + 1, size + step.size
                    if media >= self._habits.wave_media or size >= self._habits.wave_bytes:
                        break
                elif len(wave) >= self._habits.wave_texts:
                    break
        return wave

    def _run_stage(self, name: str, wave: Sequence[Step]) -> list[Outcome]:
        if not wave:
            return []
        loaded = self._loaded[name]
        streamed = name in self._made_of_pieces or bool(loaded.request and loaded.request.streamed)
        due = [step for step in wave if streamed or step.last]
        samples = [self._sample(loaded, step, streamed) for step in due]
        computed = iter(loaded.compute([s for s in samples if isinstance(s, Sample)]))
        outcomes = []
        for (work, _, last, pieces), sample in zip(due, samples, strict=True):
            result = next(computed) if isinstance(sample, Sample) else sample
            if streamed:
                if result is not None:
                    pieces[name] = result
                    work.parts.setdefault(name, []).append(loaded.stored(result))
                result = loaded.joined(work.parts.pop(name)) if last else None
            if result is not None:
                work.results[name] = result
                if name in work.job.wanted:
                    outcomes.append(Outcome(work.job.item, name, loaded.stored(result)))
        return outcomes

    def _sample(self, loaded: LoadedStage, step: Step, streamed: bool) -> Sample | Result | None:
        """Or what stands in for the result. None: this step has no piece of a streamed stage."""
        work, rows = step.work, []
        for source in loaded.extractor.inputs:
            row = step.pieces.get(source) if streamed else work.results[source]
            if row is None or isinstance(row, Absent | Failure):
                return row
            rows.append(row)
        if not loaded.request:
            return Sample(work.job.item, None, tuple(rows), streamed)
        if loaded.name not in work.requests:
            return Failure(f"it has no {loaded.extractor.reads} file")
        answer = step.answers.get(loaded.name)
        if answer is None or isinstance(answer, Absent | Failure):
            return answer
        return Sample(work.job.item, answer, tuple(rows), streamed)

    @contextmanager
    def _timed(self, wait: str, sign: int = 1) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waits[wait] += sign * (time.perf_counter() - started)


@cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
