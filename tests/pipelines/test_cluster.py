"""Real dask schedulers and workers on loopback, and signals to a real `extract`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import reelcache
from reelcache.extract.media import pool
from reelcache.features.store import Store
from reelcache.pipelines.cluster import dask_cluster
from reelcache.pipelines.extraction import command as extraction
from reelcache.pipelines.extraction import worker
from tests.conftest import ROOT
from tests.pipelines.toy import check_rows, write_files, write_recipe

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    return lambda: [line.split() for line in (tmp_path / "log").read_text().splitlines()]


@pytest.fixture
def start(log):
    with ExitStack() as stack:

        def start_process(module, *arguments, **options):
            command = [sys.executable, "-m", module, *map(str, arguments)]
            environment = {**os.environ, "PYTHONPATH": str(ROOT)}
            process = subprocess.Popen(command, env=environment, text=True, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def extract(tmp_path, start):
    videos, recipe = write_files(tmp_path / "clips", range(40)), write_recipe(tmp_path)
    command = ["extract", videos, "--store", tmp_path / "store", "--recipe", recipe, "--json"]
    command += ["--stages=bytes", "--set=bytes.seconds=0.08", "--gpus=none"]
    return lambda *more: start("reelcache", *command, *more, stdout=subprocess.PIPE)


def finish(process):
    result = json.loads(process.communicate(timeout=180)[0])
    assert process.returncode == 0
    return result["stages"]["bytes"]


@pytest.mark.long
def test_a_scheduler_s_workers_survive_an_interruption_and_a_lost_worker(
    tmp_path, start, extract, log
):
    file = tmp_path / "scheduler.json"
    start("dask", "scheduler", "--port=0", "--scheduler-file", file, *LOOPBACK)
    wait_until(lambda: file.exists() and file.stat().st_size)
    address = json.loads(file.read_text())["address"]
    workers = [start("dask", "worker", address, "--no-nanny", *LOOPBACK) for _ in range(2)]

    first = extract("--scheduler", address)
    wait_until(lambda: len(log()) >= 8)
    first.terminate()
    assert first.wait(60) == 130
    kept, seen = len(check_rows(tmp_path / "store")), len(log())
    assert 4 <= kept < 40

    second = extract("--scheduler", address)
    wait_until(lambda: len(log()) > seen + 4)
    [busy] = [worker for worker in workers if worker.pid == int(log()[-1][2])]
    busy.kill()
    assert finish(second) == {"computed": 40 - kept, "cached": kept, "absent": 0, "failed": 0}
    assert len(check_rows(tmp_path / "store")) == 40
    assert {int(pid) for _, _, pid in log()} == {worker.pid for worker in workers}


@pytest.mark.parametrize(
    "stop", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGTERM]
)
def test_a_signal_keeps_what_is_finished(tmp_path, extract, log, stop):
    process = extract()
    wait_until(lambda: len(log()) >= 10)
    process.send_signal(stop)
    assert process.wait(60) == 130
    assert 8 <= len(check_rows(tmp_path / "store")) < 40


@pytest.mark.parametrize(
    ("variable", "usable", "workers", "threads"),
    [("1", 16, 1, [16]), ("1", 16, 3, [5]), ("1", 4, 2, [4]), ("1", 16, 20, [1]), ("3", 16, 1, [])],
)
def test_a_cpu_worker_uses_its_share_of_the_cores(monkeypatch, variable, usable, workers, threads):
    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(dask_cluster, "usable_cores", lambda: usable)
    monkeypatch.setattr("torch.set_num_threads", chosen.append)
    assert dask_cluster._call(lambda _, device: device, None, lambda: "cpu", workers) == "cpu"
    assert chosen == threads


@pytest.mark.parametrize(("quota", "cores"), [("max", 64), ("750000", 8), ("9900000", 64)])
def test_decoders_are_as_many_as_a_containers_cores_and_workers_share_them(
    tmp_path, monkeypatch, quota, cores
):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(pool, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    store = Store.create(tmp_path / "store")

    def decoders(_, device):
        with ExitStack() as stack:
            stack.callback(worker.release_models)
            made = worker._worker(worker.Assignment("run", store.location, {}, {}, None), device)
            return made._engine._pool.processes

    assert decoders(None, "cpu") == cores
    assert dask_cluster._call(decoders, None, lambda: "cpu", 16) == 4


def test_our_own_cluster_listens_on_loopback_only_and_shares_the_work(tmp_path, monkeypatch, log):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    addresses = set()

    @contextmanager
    def two_workers(gpus, scheduler):
        with dask_cluster.local_cluster(["cpu", "cpu"]) as cluster:
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
                addresses.update(connection.laddr.ip for connection in listening)
            yield cluster

    monkeypatch.setattr(extraction, "open_cluster", two_workers)
    videos = write_files(tmp_path / "clips", [*range(12), "broken"])
    result = reelcache.extract_features(videos, tmp_path / "store", recipe=write_recipe(tmp_path))
    assert addresses == {"127.0.0.1"}
    assert len(check_rows(tmp_path / "store")) == 12
    assert [failure["id"] for failure in result["failures"]] == ["broken.mp4"]
    assert len({pid for _, _, pid in log()} - {str(os.getpid())}) == 2
