"""What changes a fingerprint or an item key, and what must not."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reelcache.extract.stages import MediaItem, resolve_stages
from reelcache.features.annotations import MediaFiles, Text
from reelcache.features.common.errors import Error
from reelcache.features.weights import library as weights_module
from reelcache.pipelines.recipes import load_recipe

# A change here throws away every user's cached rows of that stage.
RECORDED = {
    "light appearance": "c0e3c5cf1bbc7fd7e8ba0f756472c133",
    "light motion": "7976c42d0a3bc9f0995f86044ce4324b",
    "light detections": "0d3f472da036e3241c8b37f047fe2869",
    "light objects": "908ade5fda343244b4f1703bddba114e",
    "light text": "e2a8692cccbbdb2cfee72dcb5eaa7a59",
    "mcr appearance": "6fecf49b2c104b1d174d6f0995afb174",
    "mcr motion": "bcf308c06b4e62c8599e1689f5aea354",
    "mcr detections": "53e797dbb60149cc3709999ce0c7c4e1",
    "mcr objects": "3e98a566967c9f2bfa655994b9b111c2",
    "mcr text": "e2a8692cccbbdb2cfee72dcb5eaa7a59",
    "hcrn appearance": "e7a5fdeb7f60c45fb57c1d4f76334f4d",
    "hcrn motion": "4e76404c86a9b4d7d9f042f2d6e356b9",
    "hcrn text": "e2a8692cccbbdb2cfee72dcb5eaa7a59",
    "pacs image": "f894dcf2d487f4218a08f974ea429e0e",
    "pacs motion": "46b4234ca21c47c2d39babfe0ef565de",
    "pacs audio": "f16301936ff61448c616961a2b6f704b",
    "pacs text": "e2a8692cccbbdb2cfee72dcb5eaa7a59",
    "pacs clip_image": "f894dcf2d487f4218a08f974ea429e0e",
    "pacs clip_text": "34fa11971d99df08250339960914da72",
    "pacs clip_frames": "c1cefee98a87b28ab8c9588f240a0d51",
    "pacs audioclip": "0496af486f720988df6e9639fb3dc4cd",
    "pacs clap": "aa458aaac45c6d24fbc4fc9fd47ceaaf",
    "motion torchvision/r3d_18": "66cbf0adfef5f61c976a424433858a7c",
    "motion owner/videomae": "3b4e5eebe4bf847997ff20f5f5bff115",
    "text glove": "4ca35636fb16e37b35c64246628d39e0",
    "audio log-mel": "1fe7df927a082e159e7c72d2682ff588",
}
OWN = """
from pathlib import Path
from reelcache.extract.extractor import Extractor

class Own(Extractor):
    table: Path
    def extract(self, model, samples): ...
"""


@pytest.fixture
def files(tmp_path):
    """Resolving reads bytes and loads nothing, so any bytes will do."""
    folder = tmp_path / "files"
    (folder / "model").mkdir(parents=True)
    for name in ("model.safetensors", "tokenizer.json", "preprocessor_config.json", "README.md"):
        (folder / "model" / name).write_text(name)
    (folder / "model" / "config.json").write_text('{"model_type": "videomae"}')
    (folder / "checkpoint").write_text("weights")
    return folder


def offline(recipe, files, changes=()):
    """The recipe, with local files for all its weights."""
    settings, stages = {}, [*load_recipe(recipe, "choices"), *["clap"] * (recipe == "pacs")]
    for name, spec in load_recipe(recipe, "choices", stages, dict(changes)).items():
        model = spec.get("model", "log-mel")
        if model.startswith(("timm/", "torchvision/", "resnext", "tdn", "glove", "audioclip")):
            settings[f"{name}.weights"] = files / "checkpoint"
        elif model != "log-mel":
            settings[f"{name}.weights"] = files / "model"
    return load_recipe(recipe, "choices", stages, settings | dict(changes))


def fingerprints(recipe, files, changes=()):
    stages = resolve_stages(offline(recipe, files, changes))
    return {name: stage.fingerprint for name, stage in stages.items()}


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


def current_fingerprints(files):
    recipes = ("light", "mcr", "hcrn", "pacs")
    first = {"light": {"detections.min_score": 0.5}}  # which datasets made with it keep
    found = {
        f"{r} {n}": f for r in recipes for n, f in fingerprints(r, files, first.get(r, {})).items()
    }
    others = ["motion torchvision/r3d_18", "motion owner/videomae", "text glove", "audio log-mel"]
    for other in others:
        stage, model = other.split()
        found[other] = fingerprints("pacs", files, {f"{stage}.model": model})[stage]
    return found


def test_recorded_fingerprints(files):
    assert current_fingerprints(files) == RECORDED


@pytest.mark.parametrize(
    ("changes", "affected"),
    [
        ({"appearance.size": 112}, {"appearance", "objects"}),
        ({"appearance.model": "timm/resnet50"}, {"appearance", "objects"}),
        ({"motion.filter": "pillow"}, {"motion", "objects"}),
        ({"detections.min_score": 0.7}, {"detections", "objects"}),
        ({"objects.categories": 5}, {"objects"}),
        ({"decoder": "decord"}, {"appearance", "motion", "detections", "objects"}),
        ({"appearance.clips": "8", "detections.min_score": "0.50", "seed": 3}, set()),
    ],
)
def test_a_setting_changes_exactly_what_depends_on_it(files, changes, affected):
    if "decoder" in changes:
        pytest.importorskip("decord")
    assert changed(fingerprints("mcr", files), fingerprints("mcr", files, changes)) == affected


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("checkpoint", {"appearance", "motion", "objects"}),
        ("model/model.safetensors", {"detections", "objects", "text"}),
        ("model/config.json", {"detections", "objects", "text"}),
        ("model/tokenizer.json", {"text"}),
        ("model/preprocessor_config.json", {"detections", "objects"}),
        ("model/README.md", set()),
    ],
)
def test_contents_count_and_paths_do_not(files, file, affected):
    before = fingerprints("light", files)
    moved = Path(shutil.move(files, files.with_name("elsewhere")))
    assert fingerprints("light", moved) == before
    (moved / file).write_text("{}")
    assert changed(before, fingerprints("light", moved)) == affected


def test_random_weights_hash_seed_and_torch_and_are_announced(files, monkeypatch):
    random = {"motion.weights": "random"}
    before = fingerprints("mcr", files, random)
    assert changed(before, fingerprints("mcr", files, random | {"seed": 1})) == {
        "motion",
        "objects",
    }
    monkeypatch.setattr(weights_module, "version", lambda library: "9.0")
    assert changed(before, fingerprints("mcr", files, random)) == {"motion", "objects"}
    stages = resolve_stages(offline("mcr", files, random))
    assert {n for n, s in stages.items() if s.info.get("random_weights")} == {"motion", "objects"}


def test_a_setting_added_later_keeps_old_fingerprints(files, monkeypatch):
    from reelcache.extract.extractors.detection import objects

    class Later(objects.Objects):
        added_later = {"bins": 7}  # noqa: RUF012
        bins: int = 7

    before = fingerprints("mcr", files)
    monkeypatch.setattr(objects, "Objects", Later)
    assert fingerprints("mcr", files) == before
    assert changed(before, fingerprints("mcr", files, {"objects.bins": 3})) == {"objects"}
    monkeypatch.setattr(Later, "version", 2)
    assert changed(before, fingerprints("mcr", files)) == {"objects"}


def test_ones_own_extractor_is_hashed_with_its_source_and_files(files):
    def fingerprint(folder, **options):
        spec = {"extractor": f"{folder}/own.py:Own", "table": folder / "checkpoint"}
        return resolve_stages({"own": spec}, **options)["own"].fingerprint

    (files / "own.py").write_text(OWN)
    seen = [fingerprint(files)]
    assert fingerprint(shutil.copytree(files, files.with_name("copy"))) == seen[0]
    (files / "own.py").write_text(f"{OWN}# changed")
    seen.append(fingerprint(files))
    (files / "checkpoint").write_text("changed")
    assert fingerprint(files) not in seen and seen[0] != seen[1]

    (files / "own.py").write_text(f"open({str(files / 'ran')!r}, 'w').close()\n{OWN}")
    with pytest.raises(Error, match="never run unasked"):
        fingerprint(files, own_code=False)
    assert not (files / "ran").exists()


NESTED = """
from pathlib import Path
from pydantic import BaseModel
from reelcache.extract.extractor import Extractor

class Part(BaseModel):
    files: dict[str, list[Path]]

class Own(Extractor):
    part: Part
    def extract(self, model, samples): ...
"""


def test_files_and_folders_in_nested_settings_are_hashed_by_their_contents(files, monkeypatch):
    def stage(folder):
        part = {"files": {"a": [folder / "checkpoint", folder / "model"]}}
        return resolve_stages({"own": {"extractor": f"{files}/own.py:Own", "part": part}})["own"]

    (files / "own.py").write_text(NESTED)
    monkeypatch.chdir(shutil.copytree(files, files.with_name("copy")))
    seen = {stage(files).fingerprint, stage(Path()).fingerprint}
    assert len(seen) == 1
    assert stage(Path()).recipe["part"]["files"]["a"][0] == str(Path("checkpoint").absolute())
    for name in ("checkpoint", "model/README.md"):
        (files / name).write_text("changed")
        seen.add(stage(files).fingerprint)
    assert len(seen) == 3


IMPORTING = """
import numpy
from reelcache.extract.extractor import Extractor

class Own(Extractor):
    def extract(self, model, samples):
        from {package} import inner
        return inner.GAIN
"""


@pytest.mark.parametrize("form", ["file", "module"])
def test_an_edit_of_a_local_module_is_noticed_and_run(form, tmp_path, monkeypatch):
    package = tmp_path / f"lab_{form}"
    package.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (package / "__init__.py").touch()
    (package / "own.py").write_text(IMPORTING.format(package=package.name))
    (package / "inner.py").write_text("from .gain import GAIN")
    where = f"{package}/own.py" if form == "file" else f"{package.name}.own"
    seen = set()
    for gain in (1, 2):
        (package / "gain.py").write_text(f"GAIN = {gain}")
        stage = resolve_stages({"own": {"extractor": f"{where}:Own"}})["own"]
        assert stage.extractor().extract(None, []) == gain
        seen.add(stage.fingerprint)
    assert len(seen) == 2
    assert [name.partition(".")[2] for name in stage.identity["imports"]] == ["", "gain", "inner"]


def test_ones_own_extractor_without_local_imports_keeps_its_released_fingerprint(files):
    (files / "own.py").write_text(OWN)
    spec = {"extractor": f"{files}/own.py:Own", "table": files / "checkpoint"}
    assert resolve_stages({"own": spec})["own"].fingerprint == "fcd11d4dbea843690e0d72a753ede00b"


def test_an_item_key_hashes_exactly_what_the_stage_reads(files):
    stages = resolve_stages(offline("pacs", files))

    def keys(item):
        return {name: stages[name].item_key(item) for name in ("motion", "image", "audio")}

    item = MediaItem("a", MediaFiles(Path("a.mp4")), {"video": "1"}, (0.1, 0.1, 0.5, 0.5))
    before = keys(item)
    assert keys(item._replace(id="b", files=MediaFiles(Path("b.mov")))) == before
    assert changed(before, keys(item._replace(box=None))) == {"image"}
    assert changed(before, keys(item._replace(digests={"video": "1", "audio": "2"}))) == {"audio"}
    assert changed(before, keys(item._replace(digests={"video": "2"}))) == before.keys()
    assert before["motion"] == "684234e6d4c087efc332976d0f32615f"

    key = stages["text"].item_key
    assert (
        key(Text("a", "why", "no"))
        == key(Text("b", "why", "no"))
        == "00d67eaaa6ea7b087d23c0f2f269a507"
    )
    assert len({key(Text("a", *words)) for words in [("a b",), ("a", "b"), ("a b", "")]}) == 3


def test_resolving_every_recipe_imports_no_torch(files):
    specs = [
        offline(recipe, files, {"motion.weights": "random"}) for recipe in ("light", "mcr", "pacs")
    ]
    code = (
        "import sys, reelcache.pipelines.recipes, reelcache.extract.stages as stages\n"
        f"for specs in {specs}: stages.resolve_stages(specs)\n"
        "assert not {'torch', 'transformers', 'av'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
