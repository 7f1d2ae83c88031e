"""Each extractor against its library's plain float32 forward pass, prepared independently."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from torchvision.ops.misc import FrozenBatchNorm2d

from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.speedups import FUSING
from reelcache.extract.extractors.detection import detectors
from reelcache.extract.extractors.frames import HcrnClips
from reelcache.extract.extractors.motion import extractors as motion
from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
from reelcache.extract.extractors.motion.tdn_network import TdnTrunk
from reelcache.extract.media.sampling import Clips
from reelcache.features.weights.checkpoints import fill_from
from reelcache.features.weights.library import TORCHVISION_HOST
from reelcache.pipelines.recipes import load_recipe
from tests.extract import models
from tests.extract.seeded import (
    FPS,
    assert_close,
    cosine,
    item_of,
    made_up,
    pictures,
    row_of,
    run,
    seeded,
    uniform,
    write_media,
)

FRAMES = pictures(0)
CLIPS = [[6, 7, 8, 9], [14, 15, 16, 17]]  # two clips of four, of 24 frames
FEW = {"clips": 2, "frames": 4}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "video.mkv", FRAMES))


def squashed(indices, size):
    """(N, 3, size, size), from 0 to 255."""
    images = [
        Image.fromarray(FRAMES[i]).resize((size, size), Image.BICUBIC) for i in np.ravel(indices)
    ]
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float()


def normalized(images, mean=MEAN, std=STD):
    return torchvision.transforms.functional.normalize(images / 255, mean, std)


def as_clips(images):
    return images.unflatten(0, (2, -1)).transpose(1, 2)


def loaded(network, path):
    network.load_state_dict(torch.load(path))
    return network.eval().requires_grad_(False)


def pretrained(model_class, folder):
    return model_class.from_pretrained(folder).requires_grad_(False)


def plain_resnet18():
    network = loaded(torchvision.models.resnet18(), models.resnet18())
    network.fc = torch.nn.Identity()
    return network


def test_a_torchvision_checkpoint_gives_torchvisions_features(video):
    row = row_of("appearance", video, model="timm/resnet18", weights=models.resnet18(), **FEW)
    expected = plain_resnet18()(normalized(squashed(CLIPS, 224)))
    assert cosine(row["features"], expected.view(2, 4, -1)) > 0.9999
    assert row["frames"].tolist() == CLIPS
    np.testing.assert_allclose(row["times"], np.array(CLIPS) / FPS)


def test_overlapping_clips_of_a_short_video_keep_their_order(video):
    settings = {"size": 64, "filter": "pillow"}
    row = row_of("appearance", video, model="timm/resnet18", weights=models.resnet18(), **settings)
    expected = plain_resnet18()(normalized(squashed(range(24), 64)))
    assert row["frames"][0].tolist() == [0] * 7 + list(range(1, 10))
    assert_close(row["features"], expected.numpy()[row["frames"]])


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext", "test_efficientnet"])
def test_other_timm_families(video, architecture):
    row = row_of(
        "appearance", video, model=models.timm_folder(architecture), filter="pillow", **FEW
    )
    network = seeded(timm.create_model(architecture))
    network.reset_classifier(0)
    trained = network.pretrained_cfg
    images = normalized(squashed(CLIPS, 160), trained["mean"], trained["std"])
    assert_close(row["features"].reshape(8, -1), network(images))


def test_frame_differences(video):
    settings = {"weights": models.resnet18(), "size": 64, "filter": "pillow", "differences": 1}
    row = row_of("motion", video, model="timm/resnet18", **settings, **FEW)
    difference = normalized(squashed([9, 17], 64)) - normalized(squashed([6, 14], 64))
    assert_close(row["features"], plain_resnet18()(difference))
    np.testing.assert_allclose(row["times"], [[0.6, 0.9], [1.4, 1.7]])


@pytest.mark.parametrize("name", ["resnext3d", "tdn"])
def test_the_authors_outputs_are_reproduced(shared, name):
    golden = json.loads((shared / "golden" / f"{name}.json").read_text())
    network, prefix = (TdnTrunk(8), "base_model.") if name == "tdn" else (resnext3d_101(), "")
    tensors = made_up(golden["state_dict"])
    tensors = {key.removeprefix("module.").removeprefix(prefix): t for key, t in tensors.items()}
    fill_from(network, tensors, Path(name), unused=["fc.", "new_fc.", "conv1_temp."])
    inputs = torch.tensor(uniform("input", golden["input_shape"]) * golden["input_scale"]).float()
    fast = Runtime(name, torch.device("cpu")).place(network).fast
    fast.use([FUSING])
    with torch.inference_mode():
        outputs = fast(inputs)["features"]
    pooled = outputs.mean(0) if name == "tdn" else outputs.mean((0, 2, 3, 4))
    expected = torch.tensor(golden["output"])
    assert (pooled - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize(
    ("recipe", "blue_std", "mean"),
    [("mcr", 0.225, (114.7748, 107.7354, 99.4750)), ("hcrn", 0.224, (0, 0, 0))],
)
def test_the_corrected_and_the_literal_recipe(video, recipe, blue_std, mean):
    settings = {"size": 32, "filter": "pillow", "motion.weights": models.resnext3d(), **FEW}
    settings |= {"appearance.model": "timm/resnet18", "appearance.weights": models.resnet18()}
    rows = run(load_recipe(recipe, "media", ["appearance", "motion"], settings), [video])
    images = squashed(CLIPS, 32)
    appearance = plain_resnet18()(normalized(images, std=(*STD[:2], blue_std)))
    assert_close(rows[video.id, "appearance"]["features"].reshape(8, -1), appearance, 6e-4)
    network = torch.nn.ModuleDict({"module": resnext3d_101()}).eval().requires_grad_(False)
    network.load_state_dict(torch.load(models.resnext3d())["state_dict"], strict=False)
    motion = network["module"](as_clips(images - torch.tensor(mean).view(3, 1, 1)))
    assert_close(rows[video.id, "motion"]["features"], motion.mean((2, 3, 4)))


def test_hcrn_pads_only_the_shortest_videos_at_the_front():
    assert HcrnClips()(5).tolist() == [[0] * 13 + [1, 2, 3]] * 8
    assert HcrnClips()(12)[0].tolist() == [0] * 8 + list(range(1, 9))
    assert HcrnClips()(12)[3].tolist() == [0] * 6 + list(range(1, 11))
    assert HcrnClips()(1).tolist() == [[0] * 16] * 8
    for count in (16, 17, 300):
        np.testing.assert_array_equal(HcrnClips()(count), Clips()(count))


def test_tdn_takes_five_centre_cropped_frames_from_each_segment(video):
    settings = {"weights": models.tdn(), "size": 66, "filter": "pillow"}
    row = row_of("motion", video, model="tdn-resnet101", **settings)
    starts = [1, 3, 6, 8, 11, 13, 16, 18]  # floor((i + 1/2) * 20 / 8)
    images = [Image.fromarray(FRAMES[start + j]) for start in starts for j in range(5)]
    cropped = np.stack([image.resize((88, 66), Image.BICUBIC) for image in images])[:, :, 11:77]
    inputs = normalized(torch.tensor(cropped).permute(0, 3, 1, 2)).reshape(8, 15, 66, 66)
    trunk = TdnTrunk(8).eval().requires_grad_(False)
    state = torch.load(models.tdn())["state_dict"]
    trunk.load_state_dict({key: state[f"module.base_model.{key}"] for key in trunk.state_dict()})
    assert_close(row["features"], trunk(inputs))
    np.testing.assert_allclose(row["times"], [[s / FPS, (s + 4) / FPS] for s in starts])


@pytest.mark.parametrize("name", ["mc3_18", "s3d", "swin3d_t"])
def test_torchvision_video_models(video, name):
    weights, settings = models.torchvision_video(name), {"clips": 2, "size": 32, "filter": "pillow"}
    row = row_of("motion", video, model=f"torchvision/{name}", weights=weights, **settings)
    network = loaded(torchvision.models.get_model(name), weights)
    network.avgpool = torch.nn.AdaptiveAvgPool3d(1)
    network.fc = network.head = network.classifier = torch.nn.Identity()
    trained = torchvision.models.get_model_weights(name)["KINETICS400_V1"].transforms()
    images = normalized(squashed([range(16), range(8, 24)], 32), trained.mean, trained.std)
    assert_close(row["features"], network(as_clips(images)))


def assert_same_detections(row, plain_frames, least):
    assert len(row["scores"]) > 2
    for clip, plain in enumerate(plain_frames):
        order = plain["scores"].argsort(descending=True)
        kept, ours = order[plain["scores"][order] >= least], row["clips"] == clip
        np.testing.assert_allclose(row["scores"][ours], plain["scores"][kept], atol=1e-3)
        assert row["labels"][ours].tolist() == plain["labels"][kept].tolist()
        fractions = (plain["boxes"][kept] / torch.tensor([96, 72, 96, 72])).clip(0, 1)
        np.testing.assert_allclose(row["boxes"][ours], fractions, atol=1e-3)
    assert row["frames"].tolist() == [8, 16]


def test_mask_rcnn(video):
    settings = {"weights": models.mask_rcnn(), "clips": 2, "size": 64, "min_score": 0.06}
    row = row_of("detections", video, model="torchvision/maskrcnn_resnet50_fpn", **settings)
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=lambda n: FrozenBatchNorm2d(n, eps=0)
    )
    plain = loaded(detection.MaskRCNN(backbone, 91, min_size=64, max_size=106), models.mask_rcnn())
    frames = list(torch.tensor(FRAMES[[8, 16]]).permute(0, 3, 1, 2) / 255)
    assert_same_detections(row, plain(frames), 0.06)


@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_transformers_detectors(video, family):
    folder = models.detector(family)
    row = row_of("detections", video, model=folder, clips=2, min_score=0.1)
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(list(FRAMES[[8, 16]]), return_tensors="pt")
    outputs = pretrained(hf.AutoModelForObjectDetection, folder)(**inputs)
    plain = processor.post_process_object_detection(outputs, 0, [(72, 96)] * 2)
    assert_same_detections(row, plain, 0.1)


def test_our_tables_agree_with_torchvision():
    for name, file in (motion.FILES | detectors.FILES).items():
        first = next(iter(torchvision.models.get_model_weights(name)))
        assert first.url == TORCHVISION_HOST + file
    categories = torchvision.models.detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta[
        "categories"
    ]
    assert detectors.COCO_NAMES_BY_ID[1:] == categories[1:]
    assert len(detectors.COCO_NAMES) == 80
