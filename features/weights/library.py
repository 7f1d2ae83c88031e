"""Finds a network's files, downloading what is missing, and says what they hold. No torch."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.progress import notify
from reelcache.features.weights import hub

RANDOM = "random"
CHECKPOINT = "checkpoint"  # the role of a lone weights file, whatever its name


@dataclass(frozen=True)
class Weights:
    architecture: str | None = None  # the network's name, unless a config among `files` defines it
    files: Mapping[str, Path] = field(default_factory=dict)  # by role, or by name in `folder`
    folder: Path | None = None
    random: bool = False
    revisions: Mapping[str, str] = field(default_factory=dict)  # hub repository -> commit
    may_lack_files: bool = field(default=False, compare=False)  # of the model's, unknown offline

    def identity(self, seed: int) -> dict[str, Any]:
        identity: dict[str, Any] = {
            "files": {role: remembered_digest(path) for role, path in self.files.items()}
        }
        if self.architecture:
            identity["architecture"] = self.architecture
        if self.random:
            identity[RANDOM] = {"seed": seed, "torch": version("torch").partition("+")[0]}
        return identity

    def json(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files, or nothing if there is no such file."""
        if name not in self.files:
            return {}
        try:
            return dict(json.loads(self.files[name].read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.files[name]} is not a JSON object: {error}") from None


def is_folder(weights: str) -> bool:
    return weights != RANDOM and user_path(weights).is_dir()


class DownloadNeeded(Exception):
    """Raised by a library that may not download."""


@dataclass(frozen=True)
class Library:
    """Where one stage gets its weights."""

    stage: str
    revisions: Mapping[str, str]
    may_download: bool
    alternative: str = ""  # a model that downloads by itself, for messages
    own_code: bool = True  # whether the user, and not someone's store, named the model

    def checkpoint(
        self, architecture: str, weights: str | None, *, url: str = "", source: str = ""
    ) -> Weights:
        """One weights file for a network that we build by name: the user's, or the one at `url`."""
        if weights == RANDOM:
            return Weights(architecture, random=True)
        if weights is not None:
            path = self._existing(weights)
            if path.is_dir():
                raise UsageError(f"{self.stage}.weights={weights} is a folder; give the file.")
        elif url:
            path = self._fetch(url)
        else:
            raise self.unavailable(f"{architecture} cannot be downloaded automatically", source)
        return Weights(architecture, {CHECKPOINT: path})

    def folder(self, model: str, weights: str | None, companions: Iterable[str]) -> Weights:
        """A model in the hub's layout, with the `companions` (file patterns) that it has.

        A folder given as `weights` stands in for the whole of `model`; a file, for its tensors.
        """
        local = None if weights in (None, RANDOM) else self._existing(str(weights))
        if local and local.is_dir():
            model, weights, local = str(local), None, None
        wanted = hub.Wanted(tuple(companions), tensors=weights is None)
        folder, revisions, is_listed = user_path(model), {}, True
        if folder.is_dir():
            folder = folder.absolute()
            names = wanted.among(hub.files_under(folder))
        else:
            checkout = self._checkout(model, wanted)
            folder, names = checkout.folder, wanted.among(checkout.names)
            revisions, is_listed = {checkout.repository: checkout.commit}, checkout.is_listed
        if lacking := wanted.lacking(names):
            raise UsageError(f"{self.stage}: {model} has no {lacking}.")
        files = {name: folder / name for name in names} | ({CHECKPOINT: local} if local else {})
        return Weights(None, files, folder, weights == RANDOM, revisions, not is_listed)

    def unavailable(self, problem: str, source: str) -> UsageError:
        other = f", or use --set {self.stage}.model={self.alternative}, which downloads by itself"
        return UsageError(
            f"{self.stage}: {problem}. Get it from {source} and give it as "
            f"--set {self.stage}.weights=PATH{other if self.alternative else ''}."
        )

    def _existing(self, weights: str) -> Path:
        path = user_path(weights).absolute()
        if not path.exists():
            raise UsageError(f"{self.stage}.weights: there is no file or folder {path}.")
        return path

    def _checkout(self, model: str, wanted: "hub.Wanted") -> "hub.Checkout":
        repository, _, revision = model.partition("@")
        if not (hub.is_repository_name(repository) and hub.is_revision(revision or "main")):
            raise UsageError(f"{self.stage}.model={model} is neither a folder nor a hub model.")
        revision = revision or self.revisions.get(repository, "main")
        if checkout := hub.on_disk(repository, revision, wanted):
            return checkout
        self._start_download(repository)
        try:
            return hub.download(repository, revision, wanted)
        except hub.HubError as error:
            problem = f"{repository} cannot be downloaded ({error})"
            raise self.unavailable(problem, f"https://huggingface.co/{repository}") from None

    def _fetch(self, url: str) -> Path:
        """Into torch's own cache, so that a file which torchvision fetched is not fetched again."""
        caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
        home = user_path(os.environ.get("TORCH_HOME", caches / "torch")).absolute()
        path = home / "hub" / "checkpoints" / url.rpartition("/")[2]
        if not path.is_file():
            self._start_download(path.name)
            from torch.hub import HASH_REGEX, download_url_to_file

            checksum = HASH_REGEX.search(path.name)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                download_url_to_file(url, str(path), checksum[1] if checksum else None)
            except (OSError, RuntimeError) as error:
                raise self.unavailable(f"{path.name} cannot be downloaded ({error})", url) from None
        return path

    def _start_download(self, name: str) -> None:
        if not self.may_download:
            raise DownloadNeeded
        notify(f"{self.stage}: fetching {name}")


TORCHVISION_HOST = "https://download.pytorch.org/models/"


def locate_torchvision(
    library: Library, model: str, weights: str | None, files: Mapping[str, str]
) -> Weights:
    """Asking torchvision itself where its weights lie would import torch."""
    urls = {f"torchvision/{name}": TORCHVISION_HOST + file for name, file in files.items()}
    if model not in urls:
        raise unknown(f"{library.stage} model", model, urls)
    return library.checkpoint(model, weights, url=urls[model])
