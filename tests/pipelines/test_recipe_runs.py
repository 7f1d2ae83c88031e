"""Whole recipes, from files to the store."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image

import reelcache
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.text_embedding import embed_texts
from tests.extract import models
from tests.extract.seeded import assert_close, cosine, pictures, seeded, write_media
from tests.pipelines import rehearsal

MANUAL = (Path(__file__).parents[2] / "docs/how-to/own-extractor.md").read_text()


def extracted(tmp_path, clips, **options):
    (tmp_path / "clips").mkdir(exist_ok=True)
    for clip in clips:
        shutil.copy(clip, tmp_path / "clips")
    result = reelcache.extract_features(tmp_path / "clips", tmp_path / "store", name="x", **options)
    assert not result["failures"]
    return reelcache.open(tmp_path / "store").dataset("x")


def plain_inputs(path, indices):
    with reelcache.Video(path) as video:
        frames = video.frames(np.ravel(indices))
    resized = np.stack([Image.fromarray(f).resize((224, 224), Image.BICUBIC) for f in frames])
    images = torch.tensor(resized).permute(0, 3, 1, 2) / 255
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return torchvision.transforms.functional.normalize(images, mean, std)


def test_the_manuals_own_extractor(tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "scenes.py").write_text(code)
    (tmp_path / "scenes.yaml").write_text(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[-1])
    frames = pictures(0, count=4, height=64, width=64)
    data = extracted(
        tmp_path, [write_media(tmp_path / "a.mkv", frames)], recipe=tmp_path / "scenes.yaml"
    )
    cells = frames.reshape(4, 2, 32, 2, 32, 3).mean((2, 4)).transpose(0, 3, 1, 2) / 255
    assert_close(data["layout"]["a.mkv"], cells.reshape(4, 12).repeat(2, axis=0))
    np.testing.assert_allclose(data["layout.times"]["a.mkv"], np.repeat([0, 0.1, 0.2, 0.3], 2))


def test_decord_as_a_setting_gives_the_same_rows(shared, tmp_path):
    pytest.importorskip("decord")
    clip, rows = shared / "videos" / "mmaction_test.mp4", []
    for decoder in ("pyav", "decord"):
        settings = {"appearance.model": models.timm_folder(), "clips": 2, "decoder": decoder}
        data = extracted(tmp_path, [clip], stages=["appearance"], settings=settings, replace=True)
        assert data.stages["appearance"].identity["settings"]["decoder"] == decoder
        rows.append(data["appearance"][clip.name])
    assert cosine(*rows) > 0.9999


@pytest.mark.hub
@torch.inference_mode()
def test_light_with_real_weights(shared, tmp_path):
    expected = {
        "intel_bottles.mp4": "bottle",
        "intel_people.mp4": "person",
        "skateboarding_dog.mp4": "skateboard",
    }
    clips = [shared / "videos" / name for name in expected]
    data = extracted(
        tmp_path, clips, recipe="light", settings={"clips": 4, "frames": 1, "motion.frames": 2}
    )
    assert set(data.stages) == {"appearance", "motion", "detections", "objects", "image", "audio"}
    names = data.stages["objects"].info["labels"]
    resnet = timm.create_model(
        "hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0
    ).eval()
    dino = hf.AutoModel.from_pretrained("facebook/dinov2-small")
    for clip, wanted in zip(clips, expected.values(), strict=True):
        assert wanted in [names[k] for k in data["objects.categories"][clip.name] if k >= 0]
        plain = resnet(plain_inputs(clip, data["appearance.frames"][clip.name]))
        assert cosine(data["appearance"][clip.name].reshape(4, -1), plain) >= 0.999
        with reelcache.Video(clip) as video:
            plain = dino(plain_inputs(clip, [len(video) // 2])).pooler_output[0]
        assert cosine(data["image"][clip.name], plain) >= 0.999


@pytest.mark.hub
@pytest.mark.long
@torch.no_grad()
def test_modern_with_real_weights(shared, tmp_path):
    subjects = {"intel_bottles.mp4": "bottle", "skateboarding_dog.mp4": "skateboard"}
    clips = [shared / "videos" / name for name in subjects]
    questions = [(clip, "Who moves?", "a dog", "nothing", n) for n, clip in enumerate(clips)]
    rows = [(*row, split) for row in questions for split in ("train", "val")]
    write_csv(tmp_path / "q.csv", ["video", "question", "a0", "a1", "answer", "split"], rows)
    settings = {"clips": 2, "captions.count": 1}
    stages = ["objects", "text", "captions"]
    options = {"recipe": "modern", "name": "x", "settings": settings, "stages": stages}
    store = tmp_path / "store"
    assert not reelcache.extract_features(tmp_path / "q.csv", store, **options)["failures"]
    data = reelcache.open(store).dataset("x")

    siglip = data.stages["appearance"].recipe["model"]
    model, processor = (
        hf.AutoModel.from_pretrained(siglip),
        hf.AutoProcessor.from_pretrained(siglip),
    )
    texts = ["Bottles on a table", "A dog on a skateboard"]
    ours_TD = embed_texts(data.stages["appearance"], texts)
    for number, (clip, id) in enumerate(zip(clips, data.ids, strict=True)):
        with reelcache.Video(clip) as video:
            frames = list(video.frames(data["appearance.frames"][id].ravel()))
        padding = {"padding": "max_length", "max_length": 64, "return_tensors": "pt"}
        own = model(**processor(images=frames, text=[t.lower() for t in texts], **padding))
        features_FD = data["appearance"][id].reshape(4, -1)
        assert cosine(features_FD, own.image_embeds) >= 0.9995
        assert cosine(ours_TD, own.text_embeds) >= 0.9999
        assert (features_FD @ ours_TD.T).argmax(1).tolist() == [number] * 4
        assert subjects[clip.name] in data["captions"][id].tobytes().decode()

    bert = data.stages["text"].recipe["model"]
    inputs = hf.AutoTokenizer.from_pretrained(bert)("Who moves?", "a dog", return_tensors="pt")
    states = hf.AutoModel.from_pretrained(bert)(**inputs).last_hidden_state[0]
    assert cosine(data["text"][data["text"].ids[0]], states) >= 0.9999
    with torch.enable_grad():
        quick = {"epochs": 1, "holdout": 0, "width": 16}
        reelcache.train_model("mcr+hga", store, "x", tmp_path / "run", settings=quick, report=False)
    assert any((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.hub
@pytest.mark.long
@pytest.mark.parametrize("pad", [True, False])
def test_a_linear_probe_on_lights_audio_features(shared, tmp_path, pad):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    with (shared / "esc10" / "labels.csv").open() as file:
        sounds = list(csv.DictReader(file))
    options = {"recipe": "light", "stages": ["audio"], "settings": {"pad": pad}}
    data = extracted(tmp_path, (shared / "esc10").glob("*.ogg"), **options)
    features = data["audio"].batch([sound["file"] for sound in sounds]).astype(np.float32)
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    folds = PredefinedSplit([int(sound["fold"]) for sound in sounds])
    accuracy = cross_val_score(probe, features, [s["label"] for s in sounds], cv=folds).mean()
    print(f"ESC-10, {len(sounds)} sounds, by its folds: {accuracy:.1%}")
    assert accuracy >= 0.78


@pytest.mark.long
@torch.no_grad()
def test_mcr_at_full_size(shared, tmp_path):
    clip, resnet = shared / "videos" / "6037747123.mp4", seeded(torchvision.models.resnet101())
    torch.save(resnet.state_dict(), tmp_path / "resnet101.pth")
    settings = {
        "appearance.weights": tmp_path / "resnet101.pth",
        "motion.weights": models.resnext3d(),
        "detections.weights": models.mask_rcnn(),
        "detections.min_score": 0.06,  # seeded weights are never confident
    }
    data = extracted(tmp_path, [clip], recipe="mcr", settings=settings)
    shapes = {
        name: data[name].shape for name in ("appearance", "motion", "objects", "objects.motion")
    }
    assert list(shapes.values()) == [(8, 16, 2048), (8, 2048), (10, 8, 2048), (10, 8, 2048)]
    centres = [102, 204, 306, 408, 510, 612, 714, 816]  # of 919 frames
    assert data["detections.frames"][clip.name].tolist() == centres
    assert data["objects.mask"][clip.name][0].all()
    resnet.fc = torch.nn.Identity()
    assert cosine(data["appearance"][clip.name][:, 8], resnet(plain_inputs(clip, centres))) >= 0.999


def test_only_the_videos_that_pacs_never_released_may_be_missing(tmp_path):
    root = rehearsal.invented_pacs(tmp_path / "pacs", 4)
    options = {"stages": ["audio"], "settings": {"audio.model": "log-mel"}}
    assert not reelcache.extract_features(root, tmp_path / "a", **options)["failures"]
    result = reelcache.train_model("probe", tmp_path / "a", "pacs", tmp_path / "run", report=False)
    [dropped] = [warning for warning in result["warnings"] if "Dropped" in warning]
    assert "6 train" in dropped and "object1000" in dropped

    (root / "videos" / "object1001.mp4").unlink()
    [failure] = reelcache.extract_features(root, tmp_path / "b", **options)["failures"]
    assert failure["id"] == "object1001"
    with pytest.raises(UsageError, match="skip_missing"):
        reelcache.train_model("probe", tmp_path / "b", "pacs", tmp_path / "other", report=False)
