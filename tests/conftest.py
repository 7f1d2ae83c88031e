import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ["REELCACHE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """A device on which extraction does all that it does on a GPU: a CPU, and a GPU if any."""
    if request.param == "cuda":
        yield "cuda"
        return
    from tests.extract.gpu_habits import gpu_habits_on_a_cpu

    with gpu_habits_on_a_cpu():
        yield "cpu"


@pytest.fixture(scope="session")
def shared():
    """Third-party clips, sounds and annotations, which the repository does not carry."""
    folder = Path(os.environ.get("REELCACHE_TEST_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; REELCACHE_TEST_DATA names that folder")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs `reelcache ...` in a process of its own and checks its exit status."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "reelcache", *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
