"""Runs stages fused: one decode for all of them, ahead of the models, in batches across items."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from reelcache.extract.engine.loaded_stage import LoadedStage
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import settings_by_stage
from reelcache.extract.extractor import Sample
from reelcache.extract.items import Job, MediaItem, Outcome, Result
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Decoded, Frames, Sound
from reelcache.extract.stages import Stage
from reelcache.features.common.rows import Absent, Failure

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "av", "decord", "detectron2", "spacy")


class _Wave(NamedTuple):
    """How much goes through the stages together. It bounds memory, and what Ctrl-C loses."""

    media: int
    decoded_bytes: int
    texts: int


_CPU_WAVE = _Wave(media=4, decoded_bytes=16 * 2**20, texts=1024)
_GPU_WAVE = _Wave(media=32, decoded_bytes=256 * 2**20, texts=8192)


@dataclass
class _Work:
    job: Job
    stages: list[str]  # to compute: the wanted ones, and inputs that are not known
    results: dict[str, Result]
    decoding: dict[Path, Future[Decoded]] = field(default_factory=dict)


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
        self._settings = settings_by_stage(settings, stages)
        self.waits = {"decoding": 0.0, "models": 0.0}  # seconds
        self._wave = _GPU_WAVE if self.device.type == "cuda" else _CPU_WAVE
        self._pool = DecoderPool(decoders)
        self._loaded: dict[str, LoadedStage] = {}

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        """One outcome for each wanted stage of each job. Jobs are pulled a bounded number ahead."""
        for wave in self._waves(iter(jobs)):
            for name in self.stages:
                yield from self._run_stage(name, [work for work in wave if name in work.stages])

    def provenance(self, stage: str) -> dict[str, Any]:
        """How a stage's rows were computed, beyond what its fingerprint holds."""
        on_gpu = self.device.type == "cuda"
        facts: dict[str, Any] = {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else self.device.type,
            "libraries": {},
        }
        for runner in self._loaded[stage].runtime.runners if stage in self._loaded else ():
            facts["precision"] = runner.fast.precision
            facts["batch_size"] = runner.batch_size
        for library in _LIBRARIES:
            with suppress(PackageNotFoundError):
                facts["libraries"][library] = version(library)
        return facts

    def close(self) -> None:
        self._pool.close()
        self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _waves(self, jobs: Iterator[Job]) -> Iterator[list[_Work]]:
        ahead: deque[_Work] = deque()
        wave: list[_Work] = []
        media = decoded_bytes = 0
        try:
            while True:
                while len(ahead) <= 2 * self._pool.processes and (job := next(jobs, None)):
                    ahead.append(self._start(job))
                if not ahead:
                    break
                wave.append(work := ahead.popleft())
                if isinstance(work.job.item, MediaItem):
                    media += 1
                    with self._timed("decoding"):
                        decoded_bytes += sum(_size(f.result()) for f in work.decoding.values())
                filled = _Wave(media, decoded_bytes, len(wave) - media)
                if any(amount >= limit for amount, limit in zip(filled, self._wave, strict=True)):
                    yield wave
                    wave, media, decoded_bytes = [], 0, 0
            yield wave
        finally:
            for work in ahead:
                for future in work.decoding.values():
                    future.cancel()

    def _start(self, job: Job) -> _Work:
        needed = set(job.wanted)
        known: dict[str, Result] = {}
        for name, stage in reversed(list(self.stages.items())):
            if name in needed:
                usable = job.known.keys() & stage.stored_inputs
                known |= {source: job.known[source] for source in usable}
                needed |= set(stage.inputs) - usable
        work = _Work(job, [name for name in self.stages if name in needed], known)
        requests = defaultdict(list)
        for name in work.stages:
            loaded = self._load(name)
            if loaded.request and (path := loaded.file(job.item)):
                requests[path].append(loaded.request)
        work.decoding = {path: self._pool.submit(path, asked) for path, asked in requests.items()}
        return work

    def _load(self, name: str) -> LoadedStage:
        if name not in self._loaded:
            runtime = Runtime(
                name, self.device, self._settings[name], "source" in self.stages[name].identity
            )
            self._loaded[name] = LoadedStage(self.stages[name], runtime)
        return self._loaded[name]

    def _run_stage(self, name: str, wave: Sequence[_Work]) -> Iterator[Outcome]:
        if not wave:
            return
        loaded = self._loaded[name]
        samples = [self._sample(loaded, work) for work in wave]
        with self._timed("models"):
            computed = iter(loaded.compute([s for s in samples if isinstance(s, Sample)]))
        for work, sample in zip(wave, samples, strict=True):
            result = work.results[name] = next(computed) if isinstance(sample, Sample) else sample
            if name in work.job.wanted:
                yield Outcome(work.job.item, name, loaded.stored(result))

    def _sample(self, loaded: LoadedStage, work: _Work) -> Sample | Absent | Failure:
        item, rows = work.job.item, []
        for source in loaded.extractor.inputs:
            row = work.results[source]
            if isinstance(row, Absent | Failure):
                return row
            rows.append(row)
        if not loaded.request:
            return Sample(item, None, tuple(rows))
        if not (path := loaded.file(item)):
            return Failure(f"it has no {loaded.extractor.reads} file")
        decoded = work.decoding[path].result()[loaded.request]
        if isinstance(decoded, Absent | Failure):
            return decoded
        return Sample(item, decoded, tuple(rows))

    @contextmanager
    def _timed(self, wait: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waits[wait] += time.perf_counter() - started


def _size(decoded: Decoded) -> int:
    pixels = sum(d.pixels.nbytes for d in decoded.values() if isinstance(d, Frames))
    sounds = (d for d in decoded.values() if isinstance(d, Sound))
    return pixels + sum(window.nbytes for sound in sounds for window in sound.windows)
