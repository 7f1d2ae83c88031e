"""Finds the extractor that a stage names: a built-in one, or a class in the user's own file."""

import ast
import importlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from reelcache.extract.extractor import Extractor
from reelcache.extract.media.requests import check_decoder
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_bytes
from reelcache.features.common.user_code import run_file

# Their versions are no part of a fingerprint, even where they are installed from a checkout.
_LIBRARIES = {"reelcache", "torch", "torchvision", "timm", "transformers", "detectron2"}
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_loaded: dict[str, dict[str, tuple[Path, bytes]]] = {}  # by reference: each module as it was run


class OwnCode(NamedTuple):
    module: ModuleType
    digest: str
    imports: dict[str, str]  # the digests of local modules, by name


def load_own_code(where: str) -> OwnCode:
    """`where` is the absolute path of a Python file, or a module's name."""
    _forget_if_edited(_loaded.get(where, {}))
    is_file = where.endswith(".py")
    spec = None if is_file else find_spec(where)
    if not (is_file or (spec and spec.origin)):
        raise ModuleNotFoundError(f"No module named {where!r}")
    path, package = (Path(str(spec.origin)), spec.parent or "") if spec else (Path(where), "")
    source = path.read_bytes()
    _local_imports(source, package, path)  # so that no stale bytecode is run
    module = run_file(path, source) if is_file else importlib.import_module(where)
    imports = _local_imports(source, package, path)  # it may have added to `sys.path`
    imports.pop(module.__name__, None)
    _loaded[where] = imports | {module.__name__: (path, source)}
    digests = {name: digest_bytes(code) for name, (_, code) in sorted(imports.items())}
    text = source if is_file else inspect.getsource(module).encode()
    return OwnCode(module, digest_bytes(text), digests)


def _forget_if_edited(modules: dict[str, tuple[Path, bytes]]) -> None:
    """In a notebook, old code would otherwise make rows under the new code's fingerprint."""
    if any(not path.is_file() or path.read_bytes() != code for path, code in modules.values()):
        for name in modules:
            sys.modules.pop(name, None)
            parent, _, attribute = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(attribute, None)
        importlib.invalidate_caches()


def _local_imports(source: bytes, package: str, path: Path) -> dict[str, tuple[Path, bytes]]:
    """Found by reading, and not by running, since `load` imports only when there is work."""
    found: dict[str, tuple[Path, bytes]] = {}
    _drop_stale_bytecode(path)
    own_root, unread = package.partition(".")[0], [(source, package)]
    for code, parent in unread:
        for name in _imported_names(code, parent):
            for spec in _local_specs(name, own_root, path.parent):
                if spec.name not in found and (file := Path(spec.origin or "")).suffix == ".py":
                    found[spec.name] = file, file.read_bytes()
                    unread.append((found[spec.name][1], spec.parent or ""))
                    _drop_stale_bytecode(file)
    return found


def _imported_names(code: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _local_specs(name: str, own_root: str, beside: Path) -> Iterator[ModuleSpec]:
    """The packages that lead to `name`, and then its module if it is one."""
    root, *steps = name.split(".")
    if root in _LIBRARIES or root in sys.stdlib_module_names or root == "__main__":
        return
    spec = find_spec(root) or PathFinder.find_spec(root, [str(beside)])
    while spec and (root == own_root or not (spec.origin or "").startswith(_INSTALLED)):
        yield spec
        folders = list(spec.submodule_search_locations or ())
        if not (steps and folders):
            return
        step, parent = steps.pop(0), spec.name
        if spec := PathFinder.find_spec(step, folders):
            spec.name = f"{parent}.{step}"


def _drop_stale_bytecode(path: Path) -> None:
    """Python misses an edit that keeps a file's size, within a second of the last."""
    with suppress(OSError):
        bytecode = Path(cache_from_source(str(path)))
        if bytecode.stat().st_mtime_ns <= path.stat().st_mtime_ns:
            bytecode.unlink()


# A recipe names a kind, and the first pattern that fits its `model` picks the extractor: so
# changing `model` is all that it takes to change a network. Values are `module:Class` under
# `extractors`.
BUILT_IN: Mapping[str, Mapping[str, str]] = {
    "appearance": {"*": "appearance.extractors:Appearance"},
    "motion": {
        "resnext3d*": "motion.extractors:ResNeXt3D",
        "tdn-*": "motion.extractors:TDN",
        "timm/*": "motion.extractors:FrameDifferences",
        "torchvision/*": "motion.extractors:TorchvisionMotion",
        "*": "motion.extractors:TransformersMotion",
    },
    "differences": {"*": "motion.extractors:FrameDifferences"},
    "detections": {
        "torchvision/*": "detection.detectors:TorchvisionDetector",
        "detectron2/*": "detection.detectron2_detector:Detectron2Detector",
        "*.yaml": "detection.detectron2_detector:Detectron2Detector",
        "*": "detection.detectors:TransformersDetector",
    },
    "objects": {"*": "detection.objects:Objects"},
    "image": {"*": "appearance.extractors:BoxedImage"},
    "audio": {
        "log-mel": "audio.extractors:LogMel",
        "audioclip": "audio.audioclip:AudioClip",
        "*": "audio.extractors:AudioEncoder",
    },
    "text": {"glove": "text.glove:GloVe", "*": "text.encoder:TextEncoder"},
    "clip_text": {"*": "text.encoder:ClipText"},
    "captions": {"*": "captions.captioner:Captioner"},
    "transcript": {"*": "captions.transcriber:Transcriber"},
    "parses": {"*": "text.parses:Parses"},
}
# Small hub models, offered when other weights cannot be had.
_ALTERNATIVES = {
    "appearance": "timm/resnet18.a1_in1k",
    "motion": "timm/resnet18.a1_in1k",
    "differences": "timm/resnet18.a1_in1k",
    "detections": "facebook/detr-resnet-50",
    "image": "facebook/dinov2-small",
    "audio": "openai/whisper-tiny",
    "captions": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}


class Entry(NamedTuple):
    extractor: type[Extractor]
    name: str  # in the fingerprint
    reference: str  # what a recipe says to get it, from any working directory
    alternative: str = ""
    source_digest: str = ""  # of a user's own file
    imports: Mapping[str, str] = {}  # the digests of the local modules that it imports


def build_extractor(
    name: str, spec: Mapping[str, Any], own_code: bool = True
) -> tuple[Entry, Extractor]:
    entry = find_extractor(name, spec, own_code)
    settings = {key: value for key, value in spec.items() if key != "extractor"}
    extractor = entry.extractor.parse(settings, name)
    check_decoder(getattr(extractor, "decoder", "pyav"))
    return entry, extractor


def with_old_defaults(
    name: str, spec: Mapping[str, Any], recorded: Mapping[str, Any], mend: bool = False
) -> dict[str, Any]:
    """A stage that was `recorded` without a later setting stays so, unless `spec` names it.

    With `mend`, a text model gets the prefix that it should have had.
    """
    if ":" in str(spec.get("extractor")) or spec.get("model") != recorded.get("model"):
        return dict(spec)
    later = to_jsonable_python(find_extractor(name, spec).extractor.added_later)
    if mend:
        later.pop("prefix", None)
    return {key: old for key, old in later.items() if recorded.get(key, old) == old} | dict(spec)


def find_extractor(stage: str, spec: Mapping[str, Any], own_code: bool = True) -> Entry:
    reference, model = str(spec.get("extractor", stage)), str(spec.get("model", ""))
    if ":" in reference:
        if not own_code:
            raise UsageError(
                f"{stage} was extracted by {reference}, which is not part of reelcache. Code "
                "that a store or a run names is never run unasked."
            )
        return _own_extractor(stage, reference)
    if reference not in BUILT_IN:
        problem = unknown("extractor", reference, BUILT_IN)
        raise UsageError(f"{stage}: {problem} One's own is named as FILE.py:Class.")
    target = next(t for pattern, t in BUILT_IN[reference].items() if fnmatchcase(model, pattern))
    module, _, name = target.partition(":")
    extractor = getattr(importlib.import_module(f"reelcache.extract.extractors.{module}"), name)
    alternative = _ALTERNATIVES.get(reference, "")
    return Entry(
        extractor, extractor.stored_as, reference, "" if alternative == model else alternative
    )


def _own_extractor(stage: str, reference: str) -> Entry:
    where, _, name = reference.rpartition(":")
    try:
        if where.endswith(".py"):
            where = str(user_path(where).absolute())
        code = load_own_code(where)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise UsageError(f"{stage}.extractor: cannot import {where} ({problem}).") from error
    extractor = getattr(code.module, name, None)
    if not (isinstance(extractor, type) and issubclass(extractor, Extractor)):
        raise UsageError(f"{stage}.extractor: {where} has no reelcache.Extractor named {name!r}.")
    if inspect.isabstract(extractor):
        raise UsageError(f"{stage}.extractor: {name} needs an `extract` method.")
    return Entry(
        extractor, name, f"{where}:{name}", source_digest=code.digest, imports=code.imports
    )
