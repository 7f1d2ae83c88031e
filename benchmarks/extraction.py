"""From files to the store, against one plain pass for each network. Both sides load their models.

Weights are seeded and the media generated. The questions are NExT-QA's where they are at hand.
"""

import csv
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
import torch
import torchvision
import transformers

import reelcache
from benchmarks.harness import Comparison, compare
from benchmarks.support import plain_extraction as plain
from reelcache.features.datasets import read_source
from tests.extract import models
from tests.extract.seeded import chirp, cosine, pictures, seeded, write_media

NEXTQA = Path(__file__).parents[2] / "shared" / "data" / "nextqa" / "val.csv"
_stores = count()


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    # A GPU needs far more input before loading the models stops counting.
    scale = 1 if quick or device == "cpu" else 16
    for row in (frame_network, mcr_recipe, bert, whisper):
        with tempfile.TemporaryDirectory() as folder:
            yield row(Path(folder), device, scale, quick)


def frame_network(folder, device, scale, quick):
    clips, videos = 1 if quick else 8, _write_videos(folder / "videos", 1 if quick else 3 * scale)
    weights = _resnet_file(folder, "resnet50")

    def baseline():
        network = plain.resnet("resnet50", weights, device)
        for video in videos:
            features = plain.appearance_maps(network, video, clips, device).mean((3, 4))
            np.save(folder / video.stem, features.cpu().numpy())

    def agree(_, data):
        for video in videos:
            assert (
                cosine(data["appearance"][video.name], np.load(folder / f"{video.stem}.npy"))
                > 0.999
            )

    settings = {"appearance.model": "timm/resnet50", "appearance.weights": weights, "clips": clips}
    frames = len(videos) * clips * 16
    ours = _extraction(folder / "videos", device, stages=["appearance"], settings=settings)
    row = compare(
        f"ResNet-50, video to store, {frames} frames", "torchvision", baseline, ours, agree, 1
    )
    return replace(row, note=f"{row.seconds / frames * 1000:.3g} ms a frame")


def mcr_recipe(folder, device, scale, quick):
    clips, videos = 1 if quick else 8, _write_videos(folder / "videos", scale)
    weights = {
        "appearance.weights": _resnet_file(folder, "resnet101"),
        "motion.weights": models.resnext3d(),
        "detections.weights": models.mask_rcnn(),
    }
    # Seeded weights are never confident, so the threshold is where a frame keeps ten detections.
    [found] = plain.detections(plain.mask_rcnn(models.mask_rcnn(), 0, device), videos[0], 1, device)
    min_score = float(found["scores"][9:11].mean())

    def baseline():
        resnet = plain.resnet("resnet101", weights["appearance.weights"], device)
        resnext = plain.resnext(models.resnext3d(), device)
        detector = plain.mask_rcnn(models.mask_rcnn(), min_score, device)
        rows = {}
        for video in videos:
            appearance = plain.appearance_maps(resnet, video, clips, device)
            motion = plain.motion_maps(resnext, video, clips, device)
            found = plain.detections(detector, video, clips, device)
            rows[video.name] = {
                "appearance": appearance.mean((3, 4)).cpu(),
                "motion": motion.mean((2, 3)).cpu(),
                "best": max(float(score) for each in found for score in [0, *each["scores"][:1]]),
                "objects": plain.objects(appearance[:, 8], found),
                "objects.motion": plain.objects(motion, found),
            }
        return rows

    def agree(rows, data):
        for name, row in rows.items():
            assert cosine(data["appearance"][name], row["appearance"]) > 0.999
            assert cosine(data["motion"][name], row["motion"]) > 0.999
            assert abs(data["detections"][name].max(initial=0) - row["best"]) < 0.01
        name, row = next(iter(rows.items()))
        category, clip = data["objects.categories"][name][0], data["objects.mask"][name][0].argmax()
        for array in ("objects", "objects.motion"):
            assert cosine(data[array][name][0, clip], row[array][category, clip]) > 0.999

    settings = weights | {"clips": clips, "min_score": min_score}
    ours = _extraction(folder / "videos", device, recipe="mcr", settings=settings)
    row = compare(
        f"Whole mcr recipe, videos: {len(videos)}", "one pass each", baseline, ours, agree, 1
    )
    return replace(row, note=f"{len(videos) / row.seconds:.3g} videos/s")


def bert(folder, device, scale, quick):
    _write_questions(folder / "questions.csv", 4 if quick else 120 * scale)
    texts = list(read_source(folder / "questions.csv").annotations.texts())
    # Every word is one token, as nearly all of NExT-QA's are in BERT's own vocabulary.
    words = sorted({word for text in texts for word in text.joined.lower().split()})
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    torch.manual_seed(0)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "bert")
    transformers.BertModel(transformers.BertConfig()).save_pretrained(folder / "bert")

    def agree(expected, data):
        for text, states, length in zip(texts, *expected, strict=True):
            assert length == 37 or cosine(data["text"][text.id], states[:length]) > 0.999

    def baseline():
        return plain.bert_states(folder / "bert", texts, device)

    settings = {"text.weights": folder / "bert"}
    ours = _extraction(folder / "questions.csv", device, stages=["text"], settings=settings)
    kind = "NExT-QA's" if NEXTQA.exists() else "generated"
    return compare(f"BERT, {len(texts)} of {kind} texts", "padded to 37", baseline, ours, agree, 1)


def whisper(folder, device, scale, quick):
    (folder / "sounds").mkdir()
    paths = [folder / "sounds" / f"{n}.wav" for n in range(1 if quick else 12 * scale)]
    sounds = [write_media(path, sound=chirp(n, 5)) for n, path in enumerate(paths)]
    torch.manual_seed(0)
    transformers.WhisperModel(transformers.WhisperConfig()).save_pretrained(folder / "tiny")
    transformers.WhisperFeatureExtractor().save_pretrained(folder / "tiny")

    def agree(expected, data):
        assert cosine(data["audio"].batch([sound.name for sound in sounds]), expected) > 0.999

    def baseline():
        return plain.whisper_means(folder / "tiny", sounds, device)

    settings = {"audio.weights": folder / "tiny"}
    ours = _extraction(folder / "sounds", device, stages=["audio"], settings=settings)
    work = f"Whisper tiny, {len(sounds)} sounds of 5 s"
    return compare(work, "transformers", baseline, ours, agree, 1)


def _extraction(source, device, **options):
    def extract():
        store = source.parent / f"store{next(_stores)}"
        gpus = "none" if device == "cpu" else str(torch.device(device).index or 0)
        result = reelcache.extract_features(source, store, name="x", gpus=gpus, **options)
        assert not result["failures"], result["failures"]
        return reelcache.open(store).dataset("x")

    return extract


def _resnet_file(folder, name):
    torch.save(seeded(torchvision.models.get_model(name)).state_dict(), folder / f"{name}.pth")
    return folder / f"{name}.pth"


def _write_videos(folder, videos):
    """Ten seconds of H.264 at NExT-QA's usual size. They differ only in their titles."""
    folder.mkdir()
    paths = [folder / f"{number}.mp4" for number in range(videos)]
    with av.open(str(paths[0]), "w") as file:
        stream = file.add_stream("libx264", rate=30, options={"preset": "veryfast"})
        stream.width, stream.height = 640, 480
        for pixels in pictures(0, 300, 480, 640):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    for path in paths[1:]:
        with av.open(str(paths[0])) as original, av.open(str(path), "w") as copy:
            copy.metadata["title"] = path.stem
            stream = copy.add_stream_from_template(original.streams.video[0])
            for packet in original.demux():
                if packet.size:
                    packet.stream = stream
                    copy.mux(packet)
    return paths


def _write_questions(path, questions):
    columns = ["question", "a0", "a1", "a2", "a3", "a4"]
    if NEXTQA.exists():
        with NEXTQA.open() as file:
            rows = [[row[column] for column in columns] for row in csv.DictReader(file)]
    else:  # about as long as NExT-QA's
        random = np.random.default_rng(0)
        lengths = ([random.integers(6, 18), *random.integers(1, 6, 5)] for _ in range(questions))
        rows = [[" ".join(random.choice(models.WORDS[:12], n)) for n in row] for row in lengths]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", *columns, "answer", "split"])
        for answer, row in zip(cycle(range(5)), islice(rows, questions), strict=False):
            writer.writerow(["none.mp4", *row, answer, "train"])
