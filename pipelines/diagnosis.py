"""`doctor`: whether this machine can do the job, and what is missing if it cannot."""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich.filesize import decimal

from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import FrameRequest
from reelcache.extract.media.sampling import Spread
from reelcache.extract.stages import stages_without_weights
from reelcache.features.common.digests import cache_folder
from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import Store
from reelcache.features.store.storage import TEMPORARY_PREFIX, LocalStorage
from reelcache.pipelines.recipes import BUILT_IN, load_for_any_source

_EXTRAS = {
    "decord": "decoder=decord",
    "detectron2": "detectron2's detectors",
    "spacy": "the parses that B2A reads",
}


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem"]  # a note is something that only some uses need
    detail: str


def doctor(store: str | Path | None = None) -> dict[str, Any]:
    """Check devices, decoders, weights and the cache, and the store if one is given."""
    checks = [*_devices(), _decoder(), *_extras(), *_weights(), _cache()]
    if store is not None:
        checks.append(check_store(store))
    ok = all(check.status != "problem" for check in checks)
    return {"ok": ok, "checks": [check._asdict() for check in checks]}


def _devices() -> Iterator[Check]:
    try:
        import torch
        import torchvision
    except Exception as error:  # builds that do not match fail in many ways
        yield Check("torch", "problem", f"{error}. Install torch and torchvision together.")
        return
    yield Check("torch", "ok", f"torch {torch.__version__}, torchvision {torchvision.__version__}")
    if not torch.cuda.is_available():
        why = "finds no NVIDIA GPU or driver" if torch.version.cuda else "is a CPU build"
        yield Check("gpu", "note", f"torch {why}, so everything runs on the CPU")
        return
    for number in range(torch.cuda.device_count()):
        try:
            torch.ones(2, device=f"cuda:{number}").sum().item()
            free, total = torch.cuda.mem_get_info(number)
            name = torch.cuda.get_device_name(number)
            yield Check(f"gpu {number}", "ok", f"{name}, {decimal(free)} of {decimal(total)} free")
        except RuntimeError as error:
            yield Check(f"gpu {number}", "problem", _gpu_fault(number, error))


def _gpu_fault(number: int, error: RuntimeError) -> str:
    import torch

    if "no kernel image" not in str(error):
        return str(error).partition("\n")[0]
    card = torch.cuda.get_device_properties(number)
    return (
        f"{card.name} is sm_{card.major}{card.minor}, and this build of torch has kernels only for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build that serves the card: "
        "https://pytorch.org/get-started/locally/"
    )


def _decoder() -> Check:
    """Decode a generated video the way that `extract` does, in a process of its own."""
    from reelcache.pipelines.demo.scenes import Scene, write_video

    request = FrameRequest(Spread(2), (32, 32))
    with tempfile.TemporaryDirectory() as folder, DecoderPool() as pool:
        write_video(Scene("the cat", "the cup", "grass", "wood", 0), Path(folder, "test.mp4"))
        result = pool.submit(Path(folder, "test.mp4"), [request]).result()[request]
    if isinstance(result, Absent | Failure):
        return Check("decoder", "problem", result.reason)
    return Check("decoder", "ok", f"PyAV {version('av')} decodes H.264; {pool.processes} cores")


def _extras() -> Iterator[Check]:
    for package, purpose in _EXTRAS.items():
        try:
            yield Check(package, "ok", version(package))
        except PackageNotFoundError:
            yield Check(package, "note", f"not installed; needed only for {purpose}")


def _weights() -> Iterator[Check]:
    for recipe in BUILT_IN:
        lacking = stages_without_weights(load_for_any_source(recipe))
        if lacking:
            advice = f"`reelcache fetch-weights --recipe {recipe}` gets them or says how"
            yield Check(
                f"recipe {recipe}", "note", f"no weights for {', '.join(lacking)}; {advice}"
            )
        else:
            yield Check(f"recipe {recipe}", "ok", "all weights are on disk")


def _cache() -> Check:
    if problem := _write_problem(Store(cache_folder())):
        return Check("cache", "problem", f"{problem} REELCACHE_CACHE names another folder.")
    free = decimal(shutil.disk_usage(cache_folder()).free)
    return Check("cache", "ok", f"{cache_folder()}, {free} free")


def check_store(location: str | Path) -> Check:
    try:
        store = Store(location)
        if not store.exists():
            return _future_store(store)
        count = len(store.datasets)
    except (Error, OSError) as error:
        return Check("store", "problem", str(error))
    if _write_problem(store):
        return Check(
            "store", "note", f"{count} datasets; read-only, so you can train but not extract"
        )
    detail = f"{count} datasets; you can read and write"
    if isinstance(store.storage, LocalStorage):
        shared = Path(store.location).stat().st_mode & stat.S_IWGRP
        detail += f", and your group {'can' if shared else 'cannot'} write"
        detail += f"; {decimal(shutil.disk_usage(store.location).free)} free"
    return Check("store", "ok", detail)


def _future_store(store: Store) -> Check:
    store.check_vacant()
    if isinstance(store.storage, LocalStorage):
        nearest = nearest_folder(Path(store.location))
        if not os.access(nearest, os.W_OK):
            return Check(
                "store", "problem", f"there is no store, and you cannot write to {nearest}"
            )
    return Check("store", "note", "there is no store yet; `extract` will make it")


def nearest_folder(path: Path) -> Path:
    """The folder itself, or the one in which it would be made."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _write_problem(store: Store) -> str:
    probe = TEMPORARY_PREFIX + secrets.token_hex(8)
    try:
        store.storage.write(probe, [b""])
        store.storage.remove(probe)
    except (Error, OSError) as error:
        return str(error)
    return ""
