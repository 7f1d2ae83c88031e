"""The three datasets with generated media, and seeded models to reproduce the papers with."""

import csv
import json
import shutil
from functools import cache
from importlib.util import find_spec
from itertools import chain, combinations

import av
import h5py
import numpy as np
import transformers as hf

from reelcache.pipelines.tuning import BASE_MODEL
from tests.extract import models
from tests.extract.seeded import FPS, RATE, chirp, pictures
from tests.features import published

# spaCy is an extra. Where it is absent, each word hangs from the first.
PARSER = """
import re
import numpy as np
from reelcache import Extractor

class Parser(Extractor):
    reads = "text"

    def extract(self, model, samples):
        for sample in samples:
            words = [word.span() for word in re.finditer(r"\\w+", sample.text.joined)]
            yield {"edges": np.array([(*word, *words[0]) for word in words], np.int32)}
"""


def write_videos(folder, ids):
    """H.264 with sound, as the datasets have it."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, id in enumerate(ids):
        with av.open(str(folder / f"{id}.mp4"), "w") as file:
            video = file.add_stream("h264", rate=FPS, height=72, width=96)
            audio = file.add_stream("aac", rate=RATE, layout="mono")
            block = av.AudioFrame.from_ndarray(chirp(number, 1)[None], format="s16", layout="mono")
            block.sample_rate, block.pts = RATE, 0
            for pixels in pictures(number, 10):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
            file.mux([*video.encode(), *audio.encode(block), *audio.encode()])


def _ids(count):
    splits = enumerate(("train", "val", "test"), 1)
    return {split: [f"{place}00{n}" for n in range(count)] for place, split in splits}


def invented_nextqa(root, count=2):
    """Every question has its own words, or tuning would count as having seen the others."""
    for split, ids in _ids(count).items():
        rows = published.nextqa_rows(ids)
        for row in rows:
            row[4] = f"why did the {split} dog run {row[0]} {row[6]}"
        published.write_rows(root / f"{split}.csv", [published.NEXTQA_HEADER, *rows])
    write_videos(root / "NExTVideo", chain(*_ids(count).values()))
    return root


def invented_causal_vidqa(root, count=2, width=8):
    train, valid, test = _ids(count).values()
    published.write_causal_vidqa(root, train=train, valid=valid, test=test)
    for id in test:  # the answers that were released later
        shutil.copy(root / "QA" / train[0] / "answer.json", root / "QA" / id)
    (root / "visual_feature").mkdir()
    with h5py.File(root / "visual_feature" / "ROI_text.h5", "w") as file:
        for id in (*train[1:], *valid, *test):
            file[f"{id}/person_1"] = np.random.default_rng(int(id)).random(width, np.float32)
    write_videos(root / "dataset", [*train, *valid, *test])
    return root


def invented_pacs(root, count=3):
    """object1000 has no video, as 23 of the published objects have none."""
    objects = {s: [f"object{id}" for id in ids] for s, ids in _ids(count).items()}
    materials, described = ("wood", "metal", "glass"), {}
    for split, ids in objects.items():
        qa, material = {}, {}
        for n, pair in enumerate(combinations(ids, 2)):
            label = {} if split == "test" else {"label": n % 2}
            qa["_".join(pair)] = {
                f"question{k}": {"text": text, **label}
                for k, text in enumerate(["which is heavy", "which did run"])
            }
            text = f"Which object is more likely to be made of {materials[n % 3]}?"
            material["_".join(pair)] = {"q0": {"text": text, "label": n % 2}}
        published.write_json(root / "json" / f"{split}_data.json", qa)
        published.write_json(root / "json" / f"{split}_data_mat.json", material)
        for n, id in enumerate(ids):
            described[id] = {"bounding_box": [320, 180, 960, 600], "materials": [materials[n % 3]]}
    published.write_json(root / "json" / "objects.json", described)
    filmed = list(described)[1:]
    published.write_json(root / "json" / "youtube_info.json", {"x": {id: {} for id in filmed}})
    write_videos(root / "videos", filmed)
    return root


def real_nextqa(shared, root, count):
    """The published val and test files. train.csv is not among them, so half of val stands in."""
    shutil.copytree(shared / "nextqa", root, copy_function=shutil.copyfile)
    root.chmod(0o755)
    tables = {
        s: list(csv.reader((root / f"{s}.csv").open(encoding="utf-8"))) for s in ("val", "test")
    }
    header, *rows = tables["val"]
    for split, parity in (("train", 0), ("val", 1)):
        tables[split] = [header, *(row for row in rows if int(row[0]) % 2 == parity)]
        published.write_rows(root / f"{split}.csv", tables[split])
    firsts = (list(dict.fromkeys(row[0] for row in rows[1:]))[:count] for rows in tables.values())
    write_videos(root / "NExTVideo", chain(*firsts))
    return root


def real_pacs(shared, root, count):
    """With videos for the objects of each split's first pairs, less those that have no source."""
    shutil.copytree(shared / "pacs" / "json", root / "json")
    sources = json.loads((root / "json" / "youtube_info.json").read_text())
    filmed, ids = set().union(*sources.values()), set()
    for split in ("train", "val", "test"):
        pairs = json.loads((root / "json" / f"{split}_data.json").read_text())
        pairs, own = [set(pair.split("_")) for pair in pairs], set()
        for pair in (pair for pair in pairs if pair <= filmed):
            own |= pair if len(own | pair) <= count else set()
        ids |= own
    write_videos(root / "videos", sorted(ids))
    return root


@cache
def text_models():
    """Those of the other tests, with room for the published questions."""
    bert = hf.AutoConfig.from_pretrained(models.bert(), max_position_embeddings=128)
    clip = hf.AutoConfig.from_pretrained(models.clip())
    clip.text_config.max_position_embeddings = 400
    pictures = hf.CLIPImageProcessor(**models.SQUARE)
    return (
        models._saved("long-bert", hf.BertForMaskedLM(bert), models.tokenizer(models.bert())),
        models._saved("long-clip", hf.CLIPModel(clip), models.tokenizer(models.clip()), pictures),
    )


def parser_settings(folder):
    if find_spec("spacy") and find_spec("en_core_web_sm"):
        return {}
    (folder / "parser.py").write_text(PARSER)
    return {"parses.extractor": f"{folder / 'parser.py'}:Parser"}


def mcr_settings(folder):
    settings = {f"{stage}.model": models.timm_folder() for stage in ("appearance", "motion")}
    settings |= {"detections.model": models.detector(), "detections.min_score": 0.06}
    settings |= {f"{stage}.clips": 2 for stage in ("appearance", "motion", "detections")}
    settings |= {
        f"{s}.{k}": v for s in ("appearance", "motion") for k, v in (("frames", 2), ("size", 32))
    }
    settings["motion.extractor"] = "differences"
    settings |= {"text.model": text_models()[0], "glove.weights": models.glove()}
    settings |= parser_settings(folder)
    return settings | {
        "epochs": 1,
        "width": 8,
        "word_width": 8,
        "block_chunks": 2,
        "block_width": 4,
    }


def pacs_settings():
    named = {"image": models.vit(), "audio": models.ast(), "text": models.deberta_v3()}
    named |= dict.fromkeys(["clip_image", "clip_frames", "clip_text"], text_models()[1])
    settings = {f"{stage}.model": model for stage, model in named.items()}
    settings |= {"motion.weights": "random", "motion.size": 64}
    settings |= {"audioclip.weights": "random", "audioclip.seconds": 0.2}
    return settings | {"epochs": 1, "width": 8}


def published_widths(kind, folder):
    """Seeded networks whose rows and checkpoints have the real size, on small pictures.

    Real text needs a real vocabulary, so BERT's tokenizer serves, also in DeBERTa's place.
    """
    words = hf.AutoTokenizer.from_pretrained(BASE_MODEL)

    def saved(name, *parts):
        for part in parts:
            part.save_pretrained(folder / name)
        return {f"{name}.model": str(folder / name), f"{name}.weights": "random"}

    if kind == "pacs":
        shallow = {"num_hidden_layers": 1}
        text = {"vocab_size": len(words), "bos_token_id": 101, "eos_token_id": 102, **shallow}
        clip = hf.CLIPConfig(text_config=text, vision_config={"patch_size": 16, **shallow})
        large = hf.BertConfig(hidden_size=1024, num_attention_heads=16, **shallow)
        settings = saved("text", large, words)
        settings |= saved("image", hf.ViTConfig(**shallow), hf.ViTImageProcessor())
        settings |= saved("audio", hf.ASTConfig(**shallow), hf.ASTFeatureExtractor())
        for stage in ("clip_image", "clip_frames", "clip_text"):
            settings |= saved(stage, clip, words, hf.CLIPImageProcessor())
        settings |= {"audioclip.weights": "random", "audioclip.seconds": 0.2}
        return settings | {"motion.weights": "random", "motion.size": 64, "epochs": 1}
    (folder / "glove.txt").write_text("the" + " 0.1" * 300 + "\n")
    settings = saved("text", hf.BertConfig(num_hidden_layers=1), words)
    settings |= {"appearance.model": models.timm_folder("resnet101")}
    settings |= {"motion.weights": "random", "appearance.size": 32, "motion.size": 32}
    settings |= {"detections.weights": models.mask_rcnn(), "detections.size": 32}
    settings |= {"detections.min_score": 0.06, "glove.weights": folder / "glove.txt"}
    return settings | parser_settings(folder) | {"epochs": 1}
