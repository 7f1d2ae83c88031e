"""Getting and loading weights. The hub and torchvision's host are stand-ins made here."""

import hashlib
import json
import os
import shutil
from contextlib import nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import load_file, save_file

from reelcache.extract.extractors.motion import extractors as motion
from reelcache.extract.stages import resolve_stages, stages_without_weights
from reelcache.features.annotations import Text
from reelcache.features.common.errors import Error
from reelcache.features.weights import library as weights_library
from reelcache.pipelines.recipes import load_recipe
from tests.extract import models
from tests.extract.seeded import assert_close, item_of, pictures, row_of, write_media

TEXT = {"text": {"model": "owner/bert"}}
QUESTION = Text("0", "why did the dog run")


class StandInHub:
    """One repository, whose files are their own names and commit."""

    def __init__(self, cache):
        self.cache, self.head, self.online, self.downloads = cache, "a" * 40, True, []
        self.names = ["config.json", "vocab.txt", "model.safetensors", "pytorch_model.bin", "x.py"]

    def model_info(self, repository, revision, timeout):
        if not self.online:
            raise ConnectionError("no route")
        siblings = [SimpleNamespace(rfilename=name) for name in self.names]
        return SimpleNamespace(sha=self.head if revision == "main" else revision, siblings=siblings)

    def hf_hub_download(self, repository, name, revision):
        self.downloads.append(name)
        folder = self.cache / "models--owner--bert" / "snapshots" / revision
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({name: revision}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stand_in = StandInHub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(stand_in.cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub, "model_info", stand_in.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", stand_in.hf_hub_download)
    return stand_in


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The folder that a loopback server offers in the place of torchvision's host."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(
            weights_library, "TORCHVISION_HOST", f"http://127.0.0.1:{server.server_port}/"
        )
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        yield tmp_path
        server.shutdown()


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "video.mkv", pictures(0)))


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    assert stages_without_weights(TEXT) == ["text"]
    first = resolve_stages(TEXT)["text"]
    assert hub.downloads == ["config.json", "model.safetensors", "vocab.txt"]
    huggingface_hub.model_info = lambda *_, **__: pytest.fail("it asked the hub")
    assert (
        resolve_stages(TEXT)["text"]
        == resolve_stages(TEXT, first.info["revisions"])["text"]
        == first
    )
    assert stages_without_weights(TEXT) == []
    as_folder = resolve_stages({"text": {"model": str(first.weights.folder)}})["text"]
    assert as_folder.fingerprint == first.fingerprint


def test_a_recorded_revision_is_kept_on_a_machine_that_knows_a_newer_one(hub, tmp_path):
    first = resolve_stages(TEXT)["text"]
    shutil.rmtree(hub.cache)
    hub.head = "b" * 40
    assert resolve_stages(TEXT)["text"].fingerprint != first.fingerprint
    assert resolve_stages(TEXT, first.info["revisions"])["text"] == first


def test_without_a_network_a_cache_that_others_filled_serves(hub, tmp_path):
    hub.names.append("1_Pooling/config.json")
    first = resolve_stages(TEXT)["text"]
    hub.online = False
    shutil.rmtree(hub.cache / "models--owner--bert" / "reelcache")
    assert resolve_stages(TEXT, first.info["revisions"])["text"] == first
    assert resolve_stages(TEXT)["text"] == first


def test_a_cache_that_cannot_tell_the_pooling_is_refused_with_a_way_out(hub):
    first = resolve_stages(TEXT)["text"]
    hub.online = False
    shutil.rmtree(hub.cache / "models--owner--bert" / "reelcache")
    with pytest.raises(Error, match="fetch-weights") as refusal:
        resolve_stages(TEXT)
    assert str(first.weights.folder) in str(refusal.value)
    named = {"text": TEXT["text"] | {"weights": str(first.weights.folder)}}
    assert resolve_stages(named)["text"].fingerprint == first.fingerprint


def test_a_cache_that_cannot_tell_the_prefix_is_filled_or_refused_with_a_way_out(hub):
    hub.names += ["1_Pooling/config.json", "config_sentence_transformers.json"]
    bare = {"text": TEXT["text"] | {"prefix": "none"}}
    first, hub.online = resolve_stages(bare)["text"], False
    with pytest.raises(Error, match=r"text\.prefix=none"):
        resolve_stages(TEXT)
    for hub.online in (True, False):
        assert resolve_stages(TEXT)["text"].fingerprint == first.fingerprint
    assert hub.downloads[-1] == "config_sentence_transformers.json"


@pytest.mark.parametrize(("status", "is_tried_again"), [(429, True), (503, True), (404, False)])
def test_a_busy_hub_is_asked_again(hub, monkeypatch, status, is_tried_again):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    refusals = [HfHubHTTPError("refused", response=response)]

    def model_info(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return hub.model_info(*arguments, **options)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    with nullcontext() if is_tried_again else pytest.raises(Error, match="refused"):
        assert "vocab.txt" in resolve_stages(TEXT)["text"].weights.files


def test_the_hubs_cache_alone_serves_us_and_the_hubs_client_offline(hub, tmp_path):
    first = resolve_stages(TEXT)["text"]
    assert not (tmp_path / "assets").exists()
    cached = huggingface_hub.try_to_load_from_cache("owner/bert", "vocab.txt", hub.cache)
    assert cached == str(first.weights.files["vocab.txt"])
    [repository] = huggingface_hub.scan_cache_dir(hub.cache).repos
    assert list(repository.refs) == ["main"]


def test_a_cache_of_the_first_release_keeps_its_commit_and_gains_its_reference(hub, tmp_path):
    first, folder = resolve_stages(TEXT)["text"], hub.cache / "models--owner--bert"
    (tmp_path / "assets" / "reelcache").mkdir(parents=True)
    (folder / "reelcache/main.json").rename(tmp_path / "assets/reelcache/owner%2Fbert%40main.json")
    (folder / "refs" / "main").unlink()
    hub.head = "b" * 40
    assert resolve_stages(TEXT)["text"] == first
    assert (folder / "refs" / "main").read_text() == "a" * 40


def test_a_gated_models_explanation_is_passed_on(tmp_path, monkeypatch, cli):
    class Gated(SimpleHTTPRequestHandler):
        def do_GET(self):
            names = [{"rfilename": "config.json"}]
            body = json.dumps({"id": "owner/bert", "sha": "a" * 40, "siblings": names}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access to model owner/bert is restricted.")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Gated) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        result = cli("fetch-weights", "--stages=text", "--set=text.model=owner/bert", status=2)
        server.shutdown()
    said = " ".join(result.stderr.split())
    assert "401: Access to model owner/bert is restricted" in said and "HF_TOKEN" in said


def test_an_unreachable_hub_names_the_way_out(hub):
    hub.online = False
    way_out = r"no route.*huggingface.co/owner/bert.*text.weights=PATH.*text.model=sentence-transf"
    with pytest.raises(Error, match=way_out):
        resolve_stages(TEXT)


def test_weights_that_must_be_fetched_by_hand_stop_the_run_before_any_download(hub, host, capfd):
    for recipe, source in [("mcr", "resnext-101-kinetics.pth"), ("pacs", "MCG-NJU/TDN")]:
        with pytest.raises(Error, match=f"{source}.*motion.weights=PATH.*downloads by itself"):
            resolve_stages(load_recipe(recipe, "choices"))
    assert not hub.downloads and "GET" not in capfd.readouterr().err


def test_torchvisions_files_are_downloaded_and_checked(host, monkeypatch):
    name = f"r3d_18-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    monkeypatch.setitem(motion.FILES, "r3d_18", name)
    specs = {"motion": {"model": "torchvision/r3d_18"}}
    with pytest.raises(Error, match=r"cannot be downloaded.*404"):
        resolve_stages(specs)
    (host / name).write_text("damaged")
    with pytest.raises(Error, match=r"cannot be downloaded.*invalid hash"):
        resolve_stages(specs)
    (host / name).write_text("weights")
    [path] = resolve_stages(specs)["motion"].weights.files.values()
    assert path == Path(torch.hub.get_dir()) / "checkpoints" / name
    (host / name).unlink()
    assert resolve_stages(specs)["motion"].weights.files == {"checkpoint": path}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda state: state.pop("layer4.1.conv2.weight"), "missing: layer4.1.conv2.weight"),
        (lambda state: state.update({"layer4.2.bn1.bias": torch.ones(1)}), "extra: layer4.2.bn1"),
        (lambda state: state.update({"bn1.bias": torch.ones(1)}), "misshapen: bn1.bias"),
    ],
)
def test_a_checkpoint_must_fit_exactly(tmp_path, video, change, fault):
    state = torch.load(models.resnet18())
    change(state)
    torch.save(state, tmp_path / "odd.pth")
    with pytest.raises(Error, match=f"odd.pth does not fit.*{fault}"):
        row_of("appearance", video, model="timm/resnet18", weights=str(tmp_path / "odd.pth"))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"num_hidden_layers": 3}, "missing"),
        ({"num_hidden_layers": 1}, "extra"),
        ({"intermediate_size": 8}, "misshapen"),
    ],
)
def test_transformers_never_fills_a_gap_at_random(tmp_path, change, fault):
    config = shutil.copytree(models.bert(), tmp_path / "odd") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(Error, match=f"odd does not fit.*{fault}"):
        row_of("text", QUESTION, model=str(tmp_path / "odd"))


def test_a_lone_file_replaces_a_models_tensors(tmp_path):
    tensors = load_file(f"{models.bert()}/model.safetensors")
    last = "bert.encoder.layer.1.output.LayerNorm.bias"
    save_file(tensors | {last: tensors[last] + 1}, tmp_path / "tuned")
    tuned = row_of("text", QUESTION, model=models.bert(), weights=str(tmp_path / "tuned"))
    assert_close(tuned["features"], row_of("text", QUESTION, model=models.bert())["features"] + 1)


def test_random_weights_follow_their_seed():
    first, again, other = (
        row_of("text", QUESTION, model=models.bert(), weights="random", seed=seed)["features"]
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()


def test_code_in_a_checkpoint_or_a_model_folder_is_not_run(tmp_path, video):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(Error, match=r"bad\.pth .*never loaded"):
        row_of("appearance", video, model="timm/resnet18", weights=str(tmp_path / "bad.pth"))

    folder = shutil.copytree(models.bert(), tmp_path / "remote")
    (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(Error, match="cannot load"):
        row_of("text", QUESTION, model=str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stage", "spec", "message"),
    [
        ("motion", {"model": "resnext3d-101", "weights": "/none"}, "no file or folder /none"),
        ("motion", {"model": "torchvision/r3d18"}, "Did you mean 'torchvision/r3d_18'"),
        ("text", {"model": "./none/at/all"}, "neither a folder nor a hub model"),
        ("text", {"model": "glove"}, "nlp.stanford.edu"),
    ],
)
def test_mistakes_name_their_cause(stage, spec, message):
    with pytest.raises(Error, match=message):
        resolve_stages({stage: spec})


def test_a_model_of_the_wrong_kind_is_refused(video):
    with pytest.raises(Error, match=r"takes clips of 4 frames.*motion.frames=4"):
        resolve_stages({"motion": {"model": models.video_transformer()}})
    with pytest.raises(Error, match="extractor=differences"):
        resolve_stages({"motion": {"model": models.vit()}})
    with pytest.raises(Error, match="does not take size=64"):
        row_of("appearance", video, model=models.vit(), size=64)
    for extractor in ("appearance", "audio", "detections"):
        with pytest.raises(Error, match="cannot load"):
            row_of(extractor, video, model=models.bert())


def test_a_detector_that_computes_nan_fails_and_is_not_taken_for_an_empty_scene(tmp_path, video):
    state = torch.load(models.mask_rcnn())
    state["backbone.body.bn1.bias"][0] = float("inf")
    torch.save(state, tmp_path / "broken.pth")
    settings = {"weights": str(tmp_path / "broken.pth"), "clips": 1, "size": 32}
    result = row_of("detections", video, model="torchvision/maskrcnn_resnet50_fpn", **settings)
    assert "not finite" in result.reason


def test_a_folder_that_shares_a_models_name_is_not_taken_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models.bert(), "glove")
    shutil.copy(models.glove(), "glove/words.txt")
    stage = resolve_stages({"text": {"model": "glove", "weights": "glove/words.txt"}})["text"]
    assert stage.recipe["model"] == "glove"
    assert stage.recipe["weights"] == str(tmp_path / "glove" / "words.txt")
    stage = resolve_stages({"text": {"model": "./glove"}})["text"]
    assert stage.recipe["model"] == str(tmp_path / "glove")
