"""detectron2 and spaCy, for real. `make test-detectron2` makes their environment."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from reelcache.extract.extractors.detection.detectron2_detector import zoo_url
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.errors import Error
from tests.extract.seeded import assert_contract, pictures, row_of, sample_items, seeded

MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"
SMALL = {"clips": 2, "size": 64, "min_score": 0.06}

pytestmark = [
    pytest.mark.detectron2,
    pytest.mark.skipif(
        not os.environ.get("REELCACHE_TEST_EXTRAS"), reason="run by `make test-detectron2`"
    ),
]


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return sample_items(tmp_path_factory.mktemp("media"))


def zoo_file(path, name):
    """Made-up weights, pickled as the model zoo does it."""
    from detectron2.config import instantiate
    from detectron2.model_zoo import get_config
    from detectron2.modeling import build_model

    config = get_config(name)
    if name.endswith(".yaml"):
        config.MODEL.DEVICE = "cpu"
    model = build_model(config) if name.endswith(".yaml") else instantiate(config.model)
    scales = {"stem.conv1.weight": 0.02, "bbox_pred": 0.01, "anchor_deltas": 0.01, "cls_score": 0.5}
    arrays = {
        key: (tensor * next((s for part, s in scales.items() if part in key), 1)).numpy()
        for key, tensor in seeded(model).state_dict().items()
        if "num_batches_tracked" not in key
    }
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))
    return str(path)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return zoo_file(tmp_path_factory.mktemp("zoo") / "model_final.pkl", MASK_RCNN)


def test_mask_rcnn_keeps_the_contract_and_equals_the_default_predictor(items, weights):
    from detectron2.engine import DefaultPredictor
    from detectron2.model_zoo import get_config

    spec = {"model": f"detectron2/{MASK_RCNN}", "weights": weights, **SMALL}
    row = assert_contract({"detections": spec}, items)
    config = get_config(MASK_RCNN)
    config.MODEL.DEVICE, config.MODEL.WEIGHTS = "cpu", weights
    config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = 64, 106
    config.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.06
    plain = DefaultPredictor(config)(pictures(0)[8][..., ::-1])["instances"]
    first = row["clips"] == 0
    assert first.sum() > 2
    np.testing.assert_allclose(row["scores"][first], plain.scores, atol=1e-3)
    assert row["labels"][first].tolist() == plain.pred_classes.tolist()
    fractions = plain.pred_boxes.tensor / torch.tensor([96, 72, 96, 72])
    np.testing.assert_allclose(row["boxes"][first], fractions, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py",
        "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    ],
)
def test_other_kinds_of_config(items, tmp_path, name):
    weights = zoo_file(tmp_path / "model_final.pkl", name)
    row = row_of(
        "detections",
        items["media"][0],
        model=f"detectron2/{name}",
        weights=weights,
        **SMALL | {"min_score": 0.01},
    )
    assert len(row["scores"]) and (row["boxes"][:, 2:] > row["boxes"][:, :2]).all()


def test_names_and_addresses_agree_with_detectron2(weights):
    from detectron2.data import MetadataCatalog
    from detectron2.model_zoo.model_zoo import _ModelZooUrls

    urls = {name: zoo_url(name) for name in _ModelZooUrls.CONFIG_PATH_TO_URL_SUFFIX}
    assert urls == {name: _ModelZooUrls.query(name) for name in urls}
    assert len({url.rpartition("/")[2] for url in urls.values()}) == len(urls)  # one cache folder
    stages = resolve_stages(
        {"detections": {"model": f"detectron2/{MASK_RCNN}", "weights": weights}}
    )
    assert stages["detections"].info["labels"] == MetadataCatalog.get("coco_2017_val").thing_classes


def test_ones_own_config_is_hashed_with_its_bases_and_runs_no_code(items, tmp_path):
    from detectron2.model_zoo import get_config_file

    base, config = tmp_path / "base.yaml", tmp_path / "own.yaml"
    classes = f"_BASE_: {get_config_file(MASK_RCNN)}\nMODEL: {{ROI_HEADS: {{NUM_CLASSES: 2}}}}\n"
    base.write_text(classes)
    config.write_text("_BASE_: base.yaml\n")
    spec = {"model": str(config), "weights": "random", "labels": ["cup", "jar"], **SMALL}
    before = resolve_stages({"detections": spec})["detections"]
    assert before.info["labels"] == ["cup", "jar"]
    base.write_text(f"{classes}SEED: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    assert resolve_stages({"detections": spec})["detections"].fingerprint != before.fingerprint
    with pytest.raises(Error, match="cannot load"):
        row_of("detections", items["media"][0], **spec)
    assert not (tmp_path / "ran").exists()


def test_code_in_a_zoo_file_is_not_run(items, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"model": Payload()}))
    spec = {"model": f"detectron2/{MASK_RCNN}", "weights": str(tmp_path / "bad.pkl")}
    with pytest.raises(Error, match="mkdir, which reelcache never does"):
        row_of("detections", items["media"][0], **spec)
    assert not (tmp_path / "ran").exists()


def test_parses_keep_the_contract_and_name_each_words_head(items):
    assert_contract({"parses": {}}, items)
    text = Text("0", "The dog chased a ball.", "She smiled")
    edges = row_of("parses", text)["edges"]
    heads = {text.joined[a:b]: text.joined[c:d] for a, b, c, d in edges}
    question = {"The": "dog", "dog": "chased", "chased": "chased", "a": "ball", "ball": "chased"}
    assert heads == question | {".": "chased", "She": "smiled", "smiled": "smiled"}


def test_a_pipeline_folder_that_a_store_names_is_refused():
    folder = str(resolve_stages({"parses": {}})["parses"].weights.folder)
    by_name = resolve_stages({"parses": {}}, own_code=False)["parses"]
    assert (
        resolve_stages({"parses": {"model": folder}})["parses"].fingerprint == by_name.fingerprint
    )
    with pytest.raises(Error, match="not an installed"):
        resolve_stages({"parses": {"model": folder}}, own_code=False)


def test_resolving_imports_no_torch(weights):
    specs = {"parses": {}, "detections": {"model": f"detectron2/{MASK_RCNN}", "weights": weights}}
    code = f"import sys, reelcache.extract.stages as s; s.resolve_stages({specs})"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
