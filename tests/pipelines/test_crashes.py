import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=pytest.mark.long)])
def test_killed_writers_lose_nothing_finished_and_no_wrong_row_is_served(tmp_path, kills):
    command = [sys.executable, "-m", "tests.pipelines.crashes", tmp_path, str(kills)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    print(result.stdout)
