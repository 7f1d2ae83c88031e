"""The `captions` stage, and texts in the space of a stage's rows."""

import numpy as np
import pytest
import transformers as hf
from PIL import Image

from reelcache.extract.extractors.captions.captioner import Captioner
from reelcache.extract.stages import resolve_stages
from reelcache.features.captions import captions_from_row
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.extraction.plan import stage_records
from reelcache.pipelines.text_embedding import embed_texts
from reelcache.train.probe.zero_shot import has_text_tower
from tests.extract import models
from tests.extract.seeded import item_of, pictures, row_of, run, write_media

FRAMES = pictures(0)
SHORT = {"most_tokens": 5, "longest_side": 96, "prompt": "what"}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "video.mkv", FRAMES))


def own_caption(folder, frames, prompt=None):
    processor = hf.AutoProcessor.from_pretrained(folder)
    images = [Image.fromarray(FRAMES[frame]) for frame in frames]
    inputs = processor(images=images, text=prompt, return_tensors="pt")
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    ids = model.generate(**inputs, max_new_tokens=5)[
        0, inputs.input_ids.shape[1] if prompt else 0 :
    ]
    return Captioner(model="").shortened(processor.decode(ids, skip_special_tokens=True))


def test_each_stretch_gets_what_the_model_writes_for_its_frames_alone(video):
    row = row_of("captions", video, model=models.llava(), count=2, stills=2, **SHORT)
    texts = [own_caption(models.llava(), frames, "<i><i>what:") for frames in ([3, 9], [15, 21])]
    assert captions_from_row(row) == [(texts[0], 0, 1.2), (texts[1], 1.2, 2.4)]


def test_a_model_without_a_chat_template_gets_one_picture_and_no_prompt(video):
    row = row_of("captions", video, model=models.blip(), count=1, **SHORT)
    assert captions_from_row(row) == [(own_caption(models.blip(), [12]), None, None)]
    with pytest.raises(UsageError, match="stills=1"):
        row_of("captions", video, model=models.blip(), stills=2)


def test_a_picture_gets_one_caption_also_in_half_precision(tmp_path, gpu):
    picture = item_of(write_media(tmp_path / "one.mkv", FRAMES[:1]))
    rows = run({"captions": {"model": models.llava(), **SHORT}}, [picture], device=gpu)
    assert len(captions_from_row(rows[picture.id, "captions"])) == 1


def test_a_sentence_that_was_cut_off_is_dropped():
    text = " A dog runs.\nIt is 2.5 m long. It is from the"
    assert Captioner(model="").shortened(text) == "A dog runs."
    assert Captioner(model="", sentences=3).shortened(text) == "A dog runs. It is 2.5 m long."
    assert Captioner(model="").shortened("a dog runs") == "a dog runs"


@pytest.mark.parametrize(
    "first",
    [
        "The U.S. flag hangs on a wall.",
        "Mr. Green and Dr. A. B. Lee visit St. Anne's school at 9 a.m. on Monday.",
        "The U.S. Army band plays Symphony No. 5.",
        "A map of the U.S.",
        "A sign shows the letter B.",
        "A boy says no.",
        "The man isn't.",
    ],
)
def test_an_abbreviation_ends_a_caption_only_before_another_sentence(first):
    captioner, text = Captioner(model=""), f"{first} It is from the"
    written = next(filter(captioner.is_complete, (text[:end] for end in range(len(text)))))
    assert {captioner.shortened(each) for each in (first, text, written)} == {first}


def test_writing_stops_only_where_the_caption_can_no_longer_change():
    text = " It is 2.5 m long!\n'A dog runs.' It is from the"
    for sentences, written in [(1, " It is 2.5 m long!\n"), (2, text.partition("It is f")[0])]:
        captioner = Captioner(model="", sentences=sentences)
        starts = (text[:end] for end in range(len(text)))
        assert next(filter(captioner.is_complete, starts)) == written
        assert captioner.shortened(written) == captioner.shortened(text)


def test_videos_that_share_batches_get_their_own_captions(tmp_path, video):
    others = {"same": FRAMES[::-1], "narrow": FRAMES[:, :, :32], "short": FRAMES[5:6]}
    items = [video, *(item_of(write_media(tmp_path / f"{n}.mkv", f)) for n, f in others.items())]
    settings = {"model": models.llava(), "count": 3, **SHORT}
    together = run({"captions": settings}, items, batch_size=4, precision="float32")
    for item in items:
        alone = run({"captions": settings}, [item], precision="float32")[item.id, "captions"]
        assert captions_from_row(together[item.id, "captions"]) == captions_from_row(alone)


def record_of(extractor, model):
    return stage_records(resolve_stages({extractor: {"model": model}}))[extractor]


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_texts_score_a_row_as_the_whole_model_scores_its_picture(name, video):
    folder, texts = getattr(models, name)(), ["the dog", "a ball"]
    row = row_of("image", video, model=folder, fit="squash")["features"].astype(np.float32)
    padding = {"padding": "max_length", "max_length": 16} if name == "siglip" else {"padding": True}
    ids = hf.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt", **padding).input_ids
    size = {"height": 32, "width": 32}
    pixels = hf.AutoImageProcessor.from_pretrained(folder)(
        FRAMES[12], size=size, return_tensors="pt"
    )
    own = hf.AutoModel.from_pretrained(folder).requires_grad_(False)(input_ids=ids, **pixels)
    logits = embed_texts(record_of("image", folder), texts) @ row / np.linalg.norm(row)
    cosines = logits / hf.AutoModel.from_pretrained(folder).logit_scale.exp().item()
    np.testing.assert_allclose(cosines, own.text_embeds @ own.image_embeds[0], atol=0.005)


def test_only_a_models_own_vectors_can_be_searched_by_text():
    for extractor, model in [("appearance", models.vit()), ("differences", models.clip())]:
        assert not has_text_tower(record_of(extractor, model))
        with pytest.raises(UsageError, match="also reads text"):
            embed_texts(record_of(extractor, model), ["a dog"])
    with pytest.raises(UsageError, match="too long"):
        embed_texts(record_of("appearance", models.siglip()), ["dog " * 20])
