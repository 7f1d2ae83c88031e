"""Stores on S3, and on a folder that several Unix users share."""

import os
import pickle
import re
import shutil
import stat
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.features.store import Store, removal
from reelcache.features.store.s3 import PartCache
from reelcache.features.store.storage import FileDigest
from tests.conftest import ROOT
from tests.features.stores import files_of, fill, served, true_row
from tests.pipelines.toy import check_rows, write_files, write_recipe
from tests.train.pairs import train, write_pairs

SECRET = "dummy-secret-that-must-not-leak"
GROUP = 61000


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    import boto3  # here, so that `make gpu-check` collects this file without the S3 packages
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws" / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws" / "credentials"))
    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "cache"))
    client = boto3.Session("dummy", SECRET).client("s3", "us-east-1", endpoint_url=endpoint)
    name = f"team-{server.get_host_and_port()[1]}"
    client.create_bucket(Bucket=name)
    yield f"s3://{name}"
    server.stop()


@pytest.fixture
def downloads(monkeypatch):
    from reelcache.features.store.s3 import S3Storage

    paths, blocks = [], S3Storage.blocks
    monkeypatch.setattr(S3Storage, "blocks", lambda s, path: paths.append(path) or blocks(s, path))
    return paths


def test_a_store_on_s3_is_written_read_verified_and_copied(bucket, tmp_path):
    store = f"{bucket}/a prefix"
    with pytest.raises(UsageError, match="no store"):
        reelcache.open(store)
    fill(store, "ab", name="My clips")
    fill(store, "c", name="My clips")
    assert served(store, "abc", name="My clips") == set("abc")
    assert reelcache.ls(store)["datasets"]["My clips"]["media"] == 3
    assert reelcache.verify(store)["ok"]

    reelcache.copy(store, tmp_path / "local")
    reelcache.copy(tmp_path / "local", f"{bucket}/second")
    data = pickle.loads(pickle.dumps(reelcache.open(f"{bucket}/second").dataset("My clips")))
    np.testing.assert_array_equal(data["motion"]["c"], true_row("c")["features"])
    assert not any(SECRET.encode() in content for content in files_of(tmp_path).values())
    assert SECRET.encode() not in pickle.dumps(data)


def test_damage_on_s3_is_found_repaired_and_collected(bucket, monkeypatch):
    fill(bucket, "abc")
    storage = reelcache.open(bucket).storage
    [shard] = [f"motion/{path}" for path in storage.sizes("motion") if "features/c." in path]
    storage.write(shard, [b"x" + storage.read(shard)[1:]])
    assert served(bucket, "abc") == set("bc")
    assert [item["id"] for item in reelcache.verify(bucket, repair=True)["items"]] == ["a"]
    fill(bucket, "abc")
    assert served(bucket, "abc") == set("abc")

    abandoned = f"{shard.rsplit('/', 3)[0]}/abandoned"
    storage.write(f"{abandoned}/features/zarr.json", [b"{}"])
    assert not reelcache.gc(bucket)["entries"]
    monkeypatch.setattr(removal, "ABANDONED_SECONDS", -60)
    assert [entry["path"] for entry in reelcache.gc(bucket, yes=True)["entries"]] == [abandoned]
    assert not storage.sizes(abandoned)
    assert reelcache.verify(bucket)["ok"]


@pytest.mark.parametrize("prefix", ["store", "team/store"])
def test_folders_that_a_console_made_are_only_folders(bucket, prefix):
    import boto3

    client, store = boto3.Session().client("s3"), f"{bucket}/{prefix}"
    for folder in ("", "datasets/", "datasets/clips/"):
        client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"{prefix}/{folder}", Body=b"")
    fill(store, "ab")
    assert served(store, "ab") == set("ab")
    assert reelcache.open(store).datasets == ["clips"]
    assert reelcache.verify(store)["ok"]


def test_a_profile_gives_the_credentials_the_region_and_the_server(bucket, tmp_path, monkeypatch):
    endpoint, signatures = os.environ["AWS_ENDPOINT_URL"], set()
    (tmp_path / "aws").mkdir()
    (tmp_path / "aws" / "config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = {endpoint}\n"
    )
    (tmp_path / "aws" / "credentials").write_text(
        f"[lab]\naws_access_key_id = of-the-lab\naws_secret_access_key = {SECRET}\n"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(UsageError, match="no credentials"):
        fill(bucket, "a")
    monkeypatch.setenv("AWS_PROFILE", "lob")
    with pytest.raises(UsageError, match="ProfileNotFound"):
        fill(bucket, "a")

    from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Server

    def serve(self, request, respond, serve=Server.__call__):
        signatures.add(re.search(r"=([\w-]+)/\d+/([\w-]+)", request["HTTP_AUTHORIZATION"]).groups())
        return serve(self, request, respond)

    monkeypatch.setattr(Server, "__call__", serve)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Only obstore reads this name. Should the profile be ignored, requests still stay on loopback.
    monkeypatch.setenv("AWS_ENDPOINT", f"{endpoint}/not-the-profiles")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    fill(bucket, "ab")
    assert served(bucket, "ab") == set("ab")
    assert signatures == {("of-the-lab", "eu-west-3")}


def test_erasing_on_s3_also_empties_this_machines_cache(bucket, tmp_path):
    fill(bucket, "ab")
    assert served(bucket, "ab") == set("ab")
    reelcache.erase(bucket, datasets=["clips"], ids=["a"], yes=True)
    storage, row = reelcache.open(bucket).storage, true_row("a")["features"].tobytes()
    stored = [storage.read(f"motion/{path}") for path in storage.sizes("motion")]
    assert not any(row in content for content in [*stored, *files_of(tmp_path).values()])
    assert served(bucket, "ab") == {"b"} and reelcache.verify(bucket)["ok"]


def read_epochs(store, ids):
    feature = reelcache.open(store).dataset("clips")["motion"]
    for id in ids * 3:
        np.testing.assert_array_equal(feature[id], true_row(id)["features"])


def test_each_part_is_fetched_once(bucket, downloads):
    for ids in ("ab", "cd"):
        fill(bucket, ids)
    read_epochs(bucket, "acbd")
    read_epochs(bucket, "acbd")
    assert len(downloads) == len(set(downloads)) == 2


def test_the_cache_stays_within_its_limit_without_thrashing(
    bucket, downloads, tmp_path, monkeypatch
):
    for id in "abcd":
        fill(bucket, id)
    monkeypatch.setenv("REELCACHE_CACHE_GB", "0.00001")  # two shards of 4,824 bytes
    for ids in ("abcd", "dcba"):
        read_epochs(bucket, ids)
        assert sum(map(len, files_of(tmp_path / "cache" / "parts").values())) == 2 * 4824
    assert len(downloads) == 4


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"x" + data[1:]])
def test_a_damaged_copy_in_the_cache_is_fetched_again(bucket, downloads, tmp_path, damage):
    fill(bucket, "ab")
    read_epochs(bucket, "ab")
    [(path, data)] = files_of(tmp_path / "cache" / "parts").items()
    path.write_bytes(damage(data))
    read_epochs(bucket, "ab")
    assert (len(downloads), path.read_bytes()) == (2, data)


def test_filling_the_cache_lists_it_once(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    cache = PartCache(tmp_path, 0)
    assert all(cache.fetch(FileDigest(1, str(n)), lambda: [b"x"]) for n in range(20))
    assert len(listings) == 1


def test_a_format_1_store_on_s3_opens_and_can_be_extended(bucket):
    released = ROOT / "tests" / "fixtures" / "format-1" / "store"
    storage, local = Store(bucket).storage, reelcache.open(released).dataset("My clips")
    for path, data in files_of(released).items():
        if path.relative_to(released).parts[0] in ("zarr.json", "datasets", "audio"):
            storage.write(str(path.relative_to(released)), [data])
    fill(bucket, "a", name="My clips", stage="further", add=True)
    assert served(bucket, "a", name="My clips", stage="further") == {"a"}
    audio, expected = reelcache.open(bucket).dataset("My clips")["audio"], local["audio"]
    np.testing.assert_array_equal(audio.batch(audio.ids), expected.batch(expected.ids))


def test_extraction_writes_to_s3_and_training_reads_from_it(bucket, downloads, tmp_path):
    videos, recipe = write_files(tmp_path / "clips", "abc"), write_recipe(tmp_path)
    for count in ("computed", "cached"):
        result = reelcache.extract_features(videos, bucket, recipe=recipe, gpus="none")
        assert result["stages"]["negated"][count] == 3
    assert len(check_rows(bucket)) == 3

    write_pairs(tmp_path / "local")
    reelcache.copy(tmp_path / "local", bucket)
    downloads.clear()
    remote = train(bucket, tmp_path / "run", memory_gb=0)
    assert remote["accuracy"] == train(tmp_path / "local", tmp_path / "local-run")["accuracy"]
    assert 0 < len(downloads) == len(set(downloads))
    assert not any(SECRET.encode() in content for content in files_of(tmp_path / "run").values())


def test_mistakes_with_s3_are_explained_without_quoting_credentials(bucket):
    for location in (f"s3://dummy:{SECRET}@bucket/store", f"{bucket}-missing/store"):
        with pytest.raises(reelcache.Error, match=r"AWS_") as caught:
            fill(location, "a")
        assert SECRET not in "".join(traceback.format_exception_only(caught.value))


@pytest.fixture
def team_folder():
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    folder = Path(tempfile.mkdtemp())
    os.chown(folder, 0, GROUP)
    folder.chmod(0o775)  # without the setgid bit, which people forget
    fill(folder / "warm-up", "a")  # other users may be unable to import from this environment
    assert served(folder / "warm-up", "a") and reelcache.verify(folder / "warm-up")
    shutil.rmtree(folder / "warm-up")
    yield folder
    shutil.rmtree(folder)


def as_user(number, groups, action):
    """Run `action` in a child process of that user, with the strictest umask."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.setgroups(groups)
            os.setgid(number)
            os.setuid(number)
            os.umask(0o077)
            action()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_users_of_a_group_extend_a_store_and_an_outsider_only_reads(team_folder):
    as_user(61001, [GROUP], lambda: fill(team_folder, "ab"))
    as_user(61002, [GROUP], lambda: fill(team_folder, "c"))
    as_user(61001, [GROUP], lambda: fill(team_folder, "d"))

    def outsider():
        assert served(team_folder, "abcd") == set("abcd")
        assert reelcache.verify(team_folder)["ok"]
        with pytest.raises(reelcache.Error, match="Permission denied"):
            fill(team_folder, "e")

    as_user(61003, [], outsider)
    assert not any(path.stat().st_mode & stat.S_IWOTH for path in team_folder.rglob("*"))


def test_a_private_store_stays_private(tmp_path):
    tmp_path.chmod(0o700)
    fill(tmp_path, "a")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
