import configparser
import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import reelcache
from reelcache.pipelines.cli.commands import app
from tests.conftest import ROOT

FOLDERS = ("extract", "features", "pipelines", "train")


def option(name):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    return config["options"][name].strip().splitlines()


def source_files():
    files = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file())
    return {path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts}


def test_setup_cfg_lists_every_package():
    found = {".".join(path.parent.parts) for path in source_files() if path.suffix == ".py"}
    assert set(option("packages")) == {"reelcache", *(f"reelcache.{name}" for name in found)}


def test_the_image_pins_every_dependency_at_an_allowed_version():
    lines = (ROOT / "docker" / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, option("install_requires")):
        if requirement.name not in ("torch", "torchvision"):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_every_command_is_a_python_function():
    renamed = {"extract", "import", "export"}
    commands = [
        c for group in app.registered_groups for c in group.typer_instance.registered_commands
    ]
    assert len(commands) > 15
    for command in commands:
        name = (command.name or command.callback.__name__).replace("-", "_")
        name = f"{name}_features" if name in renamed else name.replace("train", "train_model")
        assert callable(getattr(reelcache, name)), name


def install(tmp_path, way):
    """reelcache alone, in a new environment that borrows this one's dependencies."""
    checkout = tmp_path / "checkout"
    # No symlinks, as in a checkout on a disk without them.
    own_files = (ROOT / "reelcache").glob("*.*")
    top_files = [ROOT / name for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE")]
    for path in [*top_files, *own_files, *(ROOT / path for path in source_files())]:
        (checkout / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, checkout / path.relative_to(ROOT))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, checkout], check=True)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for folder in FOLDERS:
            (checkout / "reelcache" / folder).symlink_to(f"../{folder}")
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+file://{checkout}"
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    target = ["--python", environment / "bin" / "python"]
    subprocess.run([*pip, *target, "install", "--no-deps", requirement], check=True)
    shutil.rmtree(checkout)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    installed = packages / "reelcache"
    assert source_files() <= {path.relative_to(installed) for path in installed.rglob("*")}
    assert not any((packages / folder).exists() for folder in FOLDERS)
    return environment / "bin" / "reelcache"


@pytest.mark.hub
@pytest.mark.long
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_from_an_installation_and_a_rerun_extracts_nothing(tmp_path, way):
    command = [install(tmp_path, way), "demo", "--json"]
    (tmp_path / "train.py").write_text("raise SystemExit('a user\\'s own train.py was imported')")
    first, second = (json.loads(subprocess.check_output(command, cwd=tmp_path)) for _ in range(2))
    assert [run["model"] for run in first["runs"]] == [
        "hga",
        "mcr+hga",
        "late-fusion",
        "cfpacr+late-fusion",
    ]
    assert all(run["accuracy"] > run["chance"] + 15 for run in first["runs"]), first["runs"]
    assert all(run["probe"] > run["chance"] + 15 for run in first["runs"]), first["runs"]
    assert "generated" in first["note"]
    assert first["computed"] > 0 == second["computed"]
    assert second["runs"] == first["runs"]
    assert len(list(tmp_path.glob("reelcache-demo/runs/*/report.html"))) == 4
    assert b"mel bands" in subprocess.check_output([command[0], "settings", "audio"], cwd=tmp_path)
