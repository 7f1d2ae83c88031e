import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.simulated_cuda.plugin"]

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ["REELCACHE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """Third-party clips, sounds and annotations, which the repository does not carry."""
    folder = Path(os.environ.get("REELCACHE_TEST_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; REELCACHE_TEST_DATA names that folder")
    return folder


@pytest.fixture(scope="session")
def cli(pytestconfig):
    """Runs `reelcache ...` in a process of its own and checks its exit status."""
    from tests.simulated_cuda.plugin import IS_SIMULATED

    simulation = ["-m", "tests.simulated_cuda.run"] if pytestconfig.stash[IS_SIMULATED] else []

    def run(*arguments, status=0):
        command = [sys.executable, *simulation, "-m", "reelcache", *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
