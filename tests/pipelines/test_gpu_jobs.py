"""Whole extractions as a GPU runs them by default."""

import csv
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn.modules.module import register_module_forward_pre_hook

import reelcache
from benchmarks.support.seeded import mcr_weights, pacs_weights
from reelcache.extract.engine import device
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.stages import Job, resolve_stages
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.recipes import load_recipe
from tests.extract import models
from tests.extract.seeded import chirp, cosine, item_of, pictures, results_of, write_media

MEDIA = {
    "modern": ["appearance", "motion", "detections", "objects", "image", "audio"],
    "mcr": ["appearance", "motion", "detections", "objects"],
    "pacs": ["image", "motion", "audio", "clip_image", "clip_frames", "audioclip", "clap"],
}
TEXT = {"modern": ["text"], "mcr": ["text"], "pacs": ["text", "clip_text"]}
MAX_WAITS = 8  # for a video, in all stages together
UNSURE = {"min_score": 0.06}  # seeded weights are never confident


def small_models(recipe):
    """The recipe's families, as small as they go."""
    if recipe == "pacs":
        named = {"image": models.vit(), "audio": models.ast(), "clap": models.clap()}
        named |= dict.fromkeys(["clip_image", "clip_frames", "clip_text"], models.clip())
        named["text"], more = (
            models.deberta_v3(),
            {"motion.weights": models.tdn(), "motion.size": 64},
        )
        more |= {"audioclip.weights": models.audioclip(), "audioclip.seconds": 0.2}
        more["audioclip.scale"] = "16-bit"
    elif recipe == "mcr":
        named = {"appearance": models.timm_folder(), "text": models.bert()}
        more = {"motion.weights": models.resnext3d(), "detections.weights": models.mask_rcnn()}
        more |= {"frames": 2, "size": 32} | UNSURE
    else:
        named = dict.fromkeys(["appearance", "image"], models.siglip())
        named |= {"motion": models.timm_folder(), "detections": models.detector()}
        named |= {"audio": models.whisper(), "text": models.bert()}
        more = {
            "motion.extractor": "differences",
            "detections.size": 64,
            "motion.size": 32,
        } | UNSURE
    return {f"{stage}.model": model for stage, model in named.items()} | more


def full_models(recipe, folder):
    if recipe != "pacs":
        return mcr_weights(folder) | UNSURE if recipe == "mcr" else {}
    settings = pacs_weights(folder) | {"motion.weights": models.tdn()}
    large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    large |= {"intermediate_size": 4096, "position_buckets": 256}
    hf.AutoConfig.from_pretrained(models.deberta_v3(), **large).save_pretrained(folder / "text")
    texts = {"text": folder / "text", "clip_text": settings["clip_image.model"]}
    for (stage, path), words in zip(
        texts.items(), (models.deberta_v3(), models.clip()), strict=True
    ):
        models.tokenizer(words).save_pretrained(path)
        settings |= {f"{stage}.model": str(path), f"{stage}.weights": "random"}
    return settings


def write_clips(folder, count, sizes=1):
    """The second is shorter than a clip."""
    folder.mkdir()
    return [
        write_media(
            folder / f"{n}.mkv",
            pictures(n, 3 if n == 1 else 24, width=96 + 8 * (n % sizes)),
            chirp(n, 0.3 if n == 1 else 1.2),
        )
        for n in range(count)
    ]


def write_questions(path, clips):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "question", "a0", "a1", "answer", "split"])
        for number, clip in enumerate(clips):
            question = "why did the dog run" + " to the boy" * (number % 3)
            table.writerow([clip, question, "to get the ball", "no", number % 2, "train"])
    return path


def extracted(source, store, gpus="0", **options):
    result = reelcache.extract_features(source, store, name="x", gpus=gpus, **options)
    assert not result["failures"]
    return reelcache.open(store).dataset("x")


def assert_same_detections(fast, exact, id, min_score):
    """Nine in ten of each side's, leaving out those that rounding may take across `min_score`."""
    names = ("detections", "detections.labels", "detections.clips", "detections.boxes")
    rows = [[np.asarray(data[name][id], float) for name in names] for data in (fast, exact)]
    for (scores, labels, clips, boxes), other in (rows, rows[::-1]):
        alike = (labels[:, None] == other[1]) & (clips[:, None] == other[2])
        alike &= abs(scores[:, None] - other[0]) < 0.05
        alike &= abs(boxes[:, None] - other[3]).max(2) < 0.05
        sure = scores > min_score + min(0.05, min_score / 10)
        assert alike.any(1)[sure].sum() >= 0.9 * sure.sum(), id


def assert_same_objects(fast, exact, id):
    """In each place where both have pooled the same boxes. Returns how many those are."""
    ours, theirs = (data["objects.categories"][id] for data in (fast, exact))
    slots = np.nonzero((ours[:, None] == theirs) & (theirs >= 0))
    ours, theirs = (
        {name: data[f"objects.{name}"][id][at] for name in ("mask", "boxes", "motion")}
        | {"features": data["objects"][id][at]}
        for data, at in zip((fast, exact), slots, strict=True)
    )
    same = ours["mask"] & theirs["mask"] & (abs(ours["boxes"] - theirs["boxes"]).max(2) < 0.005)
    for name in ("features", "motion") if same.any() else ():
        assert cosine(ours[name][same], theirs[name][same]) > 0.995, id
    return same.sum()


def assert_agrees_with_float32(recipe, clips, folder, settings, capsys):
    """The reference is a CPU's, so that it shares no kernel choice, stream or GPU branch."""
    table = write_questions(folder / "questions.csv", clips)
    options = {"recipe": recipe, "stages": MEDIA[recipe] + TEXT[recipe]}
    fast = extracted(table, folder / "fast", settings=settings, **options)
    notices = capsys.readouterr().err
    if "audioclip.scale" not in settings:  # PACS's faint samples may well need float32
        notices = re.sub("audioclip: float16 .* cosine .*", "", notices)
    assert "going on" not in notices
    plain = settings | {"precision": "float32"}
    exact = extracted(table, folder / "exact", "none", settings=plain, **options)
    for stage in options["stages"]:
        ids = list(exact[stage].ids)
        assert ids and sorted(fast[stage].ids) == sorted(ids)
        if stage == "detections":
            assert sum(len(exact[stage][id]) for id in ids) > len(ids)
            for id in ids:
                assert_same_detections(fast, exact, id, settings.get("min_score", 0.9))
        elif stage == "objects":
            assert sum(assert_same_objects(fast, exact, id) for id in ids) > len(ids)
        else:
            worst = min(cosine(fast[stage][id], exact[stage][id]) for id in ids)
            print(f"{recipe} {stage}: {len(ids)} rows, the least cosine is {worst:.6f}")
            assert worst > 0.999, stage
            assert any(not np.array_equal(fast[stage][id], exact[stage][id]) for id in ids)


@pytest.mark.parametrize("recipe", MEDIA)
def test_generated_clips_agree_with_float32(recipe, gpu, tmp_path, capsys):
    clips, settings = write_clips(tmp_path / "clips", 2), small_models(recipe) | {"clips": 2}
    assert_agrees_with_float32(recipe, clips, tmp_path, settings, capsys)


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize("recipe", MEDIA)
def test_the_real_clips_agree_with_float32(recipe, gpu, shared, tmp_path, capsys):
    """`modern` has its real weights. The others have seeded ones, in networks of the real size."""
    clips = sorted(path for path in (shared / "videos").iterdir() if path.suffix != ".tsv")
    assert len(clips) == 13
    assert_agrees_with_float32(recipe, clips, tmp_path, full_models(recipe, tmp_path), capsys)


@pytest.mark.parametrize("recipe", MEDIA)
def test_the_host_seldom_waits(recipe, simulated, tmp_path):
    """Each video has its own size, so none shares a pass of the detector."""
    items = [item_of(path) for path in write_clips(tmp_path / "clips", 4, sizes=4)]
    specs = load_recipe(recipe, "media", MEDIA[recipe], small_models(recipe))
    with Engine(resolve_stages(specs), "cuda", decoders=1) as engine:
        results_of(engine, items[1:2])  # loading and the checks
        simulated.reset()
        rows = results_of(engine, items)
    assert all(isinstance(row, dict) for row in rows.values())
    assert 0 < simulated.waits.total() <= MAX_WAITS * len(items), simulated.report()


def test_the_device_has_work_whenever_the_host_has_waited(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "GPU_PROFILE", replace(device.GPU_PROFILE, max_media=2))
    stages = ["appearance", "motion", "detections", "objects", "audio"]
    specs = load_recipe("modern", "media", stages, small_models("modern") | {"clips": 2})
    jobs = [Job(item_of(path), frozenset(stages)) for path in write_clips(tmp_path / "clips", 6)]
    with Engine(resolve_stages(specs), "cuda", decoders=1) as engine:
        list(engine.run(jobs[:1]))
        idle = [torch.cuda.current_stream().query() for _ in engine.run_in_batches(jobs)]
    assert idle == [False] * 14 + [True]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("gpus", ["1", "none"])
def test_only_the_named_gpus_are_touched(simulated, tmp_path, gpus, dry_run):
    simulated.machine.devices, seen = 2, set()
    [clip] = write_clips(tmp_path / "clips", 1)
    settings = {"appearance.model": models.vit(), "clips": 1}
    options = {"stages": ["appearance"], "settings": settings, "gpus": gpus, "dry_run": dry_run}

    def note(module, inputs):
        seen.update(weight.device.index for weight in module.parameters(recurse=False))

    with register_module_forward_pre_hook(note):
        reelcache.extract_features(clip.parent, tmp_path / "store", **options)
    assert seen == ({1} if gpus == "1" else {None})
    assert simulated.contexts == seen - {None} and torch.cuda.current_device() == 0


def test_a_gpu_without_kernels_is_named_as_the_cause(simulated, tmp_path):
    simulated.machine.capability = (6, 1)
    [clip] = write_clips(tmp_path / "clips", 1)
    options = {"stages": ["appearance"], "settings": {"appearance.model": models.vit()}}
    with pytest.raises(UsageError, match=r"no kernels for compute capability 6\.1.*--gpus none"):
        extracted(clip.parent, tmp_path / "store", **options)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)], ids=["T4", "A100"]
)
def test_captions_take_a_type_that_the_gpu_has(simulated, tmp_path, capability, dtype):
    simulated.machine.capability, seen = capability, set()
    [clip] = write_clips(tmp_path / "clips", 1)
    settings = {"captions.model": models.llava(), "most_tokens": 5, "prompt": "what"}

    def note(module, inputs):
        seen.update(weight.dtype for weight in module.parameters(recurse=False))

    with register_module_forward_pre_hook(note):
        extracted(
            clip.parent, tmp_path / "s", recipe="modern", stages=["captions"], settings=settings
        )
    assert seen == {dtype}


@pytest.mark.parametrize("stage", ["text", "clip_text", "captions"])
def test_no_shape_is_planned_by_cudnns_attention(simulated, tmp_path, stage):
    torch.backends.cuda.enable_cudnn_sdp(True)  # its default
    model = {"text": models.bert, "clip_text": models.clip, "captions": models.llava}[stage]()
    table = write_questions(tmp_path / "questions.csv", write_clips(tmp_path / "clips", 2))
    settings = {f"{stage}.model": model} | ({"most_tokens": 5} if stage == "captions" else {})
    recipe = "modern" if stage == "captions" else "pacs"
    extracted(table, tmp_path / "store", recipe=recipe, stages=[stage], settings=settings)
    assert simulated.totals["kernels"] and not simulated.shapes["attention"]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_a_long_job_passes_every_change_of_mode(gpu, tmp_path, monkeypatch, capsys):
    """Checked half precision, running out of memory, compiling, and a smaller last item batch."""
    profile = replace(device.GPU_PROFILE, max_media=2, compile_after=1e-9)
    monkeypatch.setattr(device, "GPU_PROFILE", profile)
    compile, compiled = torch.compile, []

    def fitting_eight(network):
        def forward(batch):
            if len(batch) > 8:
                raise torch.OutOfMemoryError
            compiled.append(len(batch))
            return whole(batch)

        whole = compile(network)
        return forward

    monkeypatch.setattr(torch, "compile", fitting_eight)
    clips = write_clips(tmp_path / "clips", 7)[0].parent
    settings = {"appearance.model": models.vit(), "clips": 2, "frames": 5}
    fast = extracted(clips, tmp_path / "fast", stages=["appearance"], settings=settings)
    notices = capsys.readouterr().err
    assert len(compiled) > 4 and "out of memory" in notices and "without it" not in notices
    settings["precision"] = "float32"
    exact = extracted(clips, tmp_path / "exact", "none", stages=["appearance"], settings=settings)
    assert cosine(fast["appearance"].batch(exact.ids), exact["appearance"].batch(exact.ids)) > 0.999
