"""Four `extract` processes on overlapping inputs, killed at random, beside a reader and gc.

A program of its own, so that it can fork writers cheaply from a process without threads.
"""

import multiprocessing
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import reelcache
import reelcache.extract.engine.pipeline
import reelcache.pipelines.extraction.command
from reelcache.features.common.errors import UsageError
from reelcache.features.store import Store, part_writer
from tests.pipelines.toy import check_rows, write_files, write_recipe

FORK = multiprocessing.get_context("fork")
WRITERS, FILES_EACH = 4, 12


def extract(folder, number):
    videos = folder / f"videos-{number}"
    recipe, store = folder / "toy.yaml", folder / "store"
    reelcache.extract_features(videos, store, recipe=recipe, name="clips", add=True, gpus="none")


def cached_keys(store):
    opened = Store(store)
    return {(*pair, key) for pair in opened.fingerprints() for key in opened.rows(*pair).numbers}


def read_and_collect(store, stop):
    """Fails if a row is wrong, or if anything that was stored is ever gone."""
    keys, ids = set(), set()
    while not stop.is_set():
        earlier_keys, earlier_ids, keys = keys, ids, cached_keys(store)
        with suppress(UsageError):  # there is no store or no dataset yet
            assert not reelcache.gc(store, yes=True)["entries"]
            ids = set()
            ids = check_rows(store)
        assert keys >= earlier_keys and ids >= earlier_ids
        time.sleep(0.02)


def main(folder, kills):
    chance, store, stop = random.Random(0), folder / "store", FORK.Event()
    part_writer.PART_ROWS = 3
    write_recipe(folder)
    reader = FORK.Process(target=read_and_collect, args=(store, stop), daemon=True)
    reader.start()
    started, finished, killed = 0, set(), 0

    def start():
        nonlocal started
        first = started * FILES_EACH // WRITERS
        write_files(folder / f"videos-{started}", range(first, first + FILES_EACH))
        process = FORK.Process(target=extract, args=(folder, started), name=str(started))
        started += 1
        process.start()
        return process

    # The kills are spread over the time that a writer needs here, whatever the machine.
    began = time.monotonic()
    for writer in [start() for _ in range(WRITERS)]:
        writer.join()
        assert writer.exitcode == 0
    lifetime = time.monotonic() - began
    writers = [start() for _ in range(WRITERS)]
    while killed < kills:
        time.sleep(chance.uniform(0, lifetime / 2))
        victim = writers.pop(chance.randrange(WRITERS))
        victim.kill()
        victim.join()
        assert victim.exitcode in (0, -9)
        killed += victim.exitcode == -9
        if victim.exitcode == 0:
            finished |= {path.name for path in (folder / f"videos-{victim.name}").iterdir()}
        writers.append(start())
    for writer in writers:
        writer.join()
        assert writer.exitcode == 0
    stop.set()
    reader.join()
    assert reader.exitcode == 0
    assert check_rows(store) >= finished
    assert reelcache.verify(store)["ok"]

    everything = range((started - 1) * FILES_EACH // WRITERS + FILES_EACH)
    write_files(folder / "videos-all", everything)
    extract(folder, "all")
    assert len(check_rows(store)) == len(everything)
    print(f"{killed} kills left {len(reelcache.verify(store)['unfinished'])} unfinished parts")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
