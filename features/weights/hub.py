"""Checkouts of Hugging Face repositories. What is on disk is found without the network."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json")
PROCESSOR_FILES = ("*processor_config.json",)

_BUSY = (429, 500, 502, 503, 504)  # HTTP statuses
_PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try
_CONFIG = "config.json"
# In the order that transformers prefers them: a layout's first file, and its shards.
_TENSOR_LAYOUTS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model-*.bin"),
)


class HubError(Exception):
    """The hub cannot be reached, or refuses."""


class Wanted(NamedTuple):
    """Which of a model's files a stage reads. The same rule serves hub and local folders."""

    companions: tuple[str, ...]
    tensors: bool

    def among(self, names: Iterable[str]) -> list[str]:
        names = set(names)
        layout = next((layout for layout in _TENSOR_LAYOUTS if layout[0] in names), ())
        patterns = (_CONFIG, *self.companions, *(layout if self.tensors else ()))
        return sorted(
            name
            for name in names
            if any(name.count("/") == p.count("/") and fnmatchcase(name, p) for p in patterns)
        )

    def lacking(self, names: list[str]) -> str | None:
        if _CONFIG not in names:
            return _CONFIG
        if self.tensors and not any(layout[0] in names for layout in _TENSOR_LAYOUTS):
            return "model.safetensors or pytorch_model.bin"
        return None


class Checkout(NamedTuple):
    repository: str
    commit: str
    names: list[str]  # all the repository's files, downloaded or not
    is_listed: bool = True  # else `names` are only those that another program downloaded

    @property
    def folder(self) -> Path:
        return _repository_folder(self.repository) / "snapshots" / self.commit


def is_repository_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def is_revision(name: str) -> bool:
    """It becomes a path in the cache."""
    return bool(re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", name))


def files_under(folder: Path) -> list[str]:
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def on_disk(repository: str, revision: str, wanted: Wanted) -> Checkout | None:
    """The checkout, if an earlier `download` shows that none of its wanted files is missing."""
    checkout = _listed(repository, revision)
    if not (
        checkout and all((checkout.folder / n).is_file() for n in wanted.among(checkout.names))
    ):
        return None
    _record(checkout, revision, overwrite=False)
    return checkout


def download(repository: str, revision: str, wanted: Wanted) -> Checkout:
    from huggingface_hub import hf_hub_download

    try:
        info = _model_info(repository, revision)
        checkout = Checkout(repository, str(info.sha), [f.rfilename for f in info.siblings or ()])
        for name in wanted.among(checkout.names):
            hf_hub_download(repository, name, revision=checkout.commit)
    except Exception as error:  # the client's errors share no base class across its versions
        if found := _fetched_by_others(repository, revision, wanted):
            return found
        raise HubError(_explanation(error)) from error
    _record(checkout, revision, overwrite=True)
    return checkout


def _model_info(repository: str, revision: str) -> Any:
    """The client tries a download again when the hub is busy, but not a listing."""
    from huggingface_hub import model_info
    from huggingface_hub.errors import HfHubHTTPError

    for pause in _PAUSES:
        try:
            return model_info(repository, revision=revision, timeout=30)
        except HfHubHTTPError as error:
            if error.response.status_code not in _BUSY:
                raise
        time.sleep(pause)
    return model_info(repository, revision=revision, timeout=30)


def _explanation(error: BaseException) -> str:
    """The hub's own words, and what to do about a model that needs permission."""
    refusal = next((e for e in (error, error.__cause__) if getattr(e, "response", None)), None)
    status = getattr(getattr(refusal, "response", None), "status_code", None)
    if status not in (401, 403):
        return str(error).strip().partition("\n")[0].rstrip(".")
    said = " ".join(str(getattr(refusal, "server_message", None) or "no reason given").split())
    return (
        f"the hub answers {status}: {said.rstrip('.')}. If the model is gated or private, "
        "accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
    )


def _record(checkout: Checkout, revision: str, overwrite: bool) -> None:
    """All within the hub's cache, so that a copy of it serves us and transformers offline."""
    files = {
        _listing(checkout.repository, name): json.dumps(checkout[:3])
        for name in (revision, checkout.commit)
    }
    if not checkout.commit.startswith(revision):
        files[_repository_folder(checkout.repository) / "refs" / revision] = checkout.commit
    with suppress(OSError):  # a read-only cache costs a request, never the run
        for path, text in files.items():
            if overwrite or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)


def _listed(repository: str, revision: str) -> Checkout | None:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    # Where version 0.1 kept it. Ignoring that could move `main` to a newer commit.
    older = Path(HF_ASSETS_CACHE) / "reelcache" / f"{quote(f'{repository}@{revision}', '')}.json"
    for path in (_listing(repository, revision), older):
        with suppress(OSError, ValueError, TypeError):
            return Checkout(*json.loads(path.read_bytes()))
    return None


def _fetched_by_others(repository: str, revision: str, wanted: Wanted) -> Checkout | None:
    """Without a network, what transformers or `hf download` left in the cache has to do."""
    if _listed(repository, revision):
        return None  # we know that files are missing
    reference = _repository_folder(repository) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    names = files_under(Checkout(repository, commit, []).folder)
    return None if wanted.lacking(names) else Checkout(repository, commit, names, False)


def _repository_folder(repository: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _listing(repository: str, revision: str) -> Path:
    return _repository_folder(repository) / "reelcache" / f"{quote(revision, '')}.json"
