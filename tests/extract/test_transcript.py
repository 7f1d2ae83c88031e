"""The `transcript` stage, with Whisper tiny on generated speech."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import reelcache
from benchmarks.support.speech import RATE, record, spoken, stored_lines, word_error_rate
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.extractors.captions import transcriber, whisper
from reelcache.extract.extractors.captions.voice import VoiceDetector
from reelcache.extract.stages import resolve_stages
from reelcache.features.captions import captions_from_row
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from tests.extract import models
from tests.extract.seeded import item_of, pictures, run, write_media

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak")]

TINY = {"transcript": {"model": "openai/whisper-tiny"}}
SENTENCES = [
    "A group of people are dancing to music.",
    "The children are playing in the garden.",
    "This is the end of the story.",
]


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "talk.wav"
    truth = record(path, [part for text in SENTENCES for part in (3, text)])
    return item_of(path), truth


@pytest.fixture(scope="module")
def model():
    runtime = Runtime("transcript", torch.device("cpu"), EngineSettings(precision="float32"))
    return whisper.Whisper(resolve_stages(TINY)["transcript"].weights, runtime, None)


def assert_heard(lines, truth):
    np.testing.assert_allclose([line[1:] for line in lines], [line[1:] for line in truth], atol=0.5)
    for line, true in zip(lines, truth, strict=True):
        assert word_error_rate(true.text, line.text) < 30, line


def test_speech_gets_timed_lines_and_other_sound_none(tmp_path, talk):
    time = np.arange(RATE // 2) / RATE
    notes = [220 * 2 ** (step / 12) for step in (0, 4, 7, 12, 7, 4) * 3]
    tones = [sum(np.sin(2 * np.pi * f * n * time) / n for n in (1, 2, 3, 4)) for f in notes]
    music = np.concatenate([8000 * tone * np.exp(-4 * time) for tone in tones]).astype(np.int16)
    record(tmp_path / "noise.wav", [40])
    wordless = [
        item_of(tmp_path / "noise.wav"),
        item_of(write_media(tmp_path / "music.mkv", sound=music)),
        item_of(write_media(tmp_path / "click.mkv", sound=np.zeros(10, np.int16))),
    ]
    film, (whole, truth) = item_of(write_media(tmp_path / "film.mkv", pictures(0))), talk
    segment = whole._replace(id="segment", span=(truth[1].start - 2, truth[1].end + 1))
    rows = run(TINY, [whole, segment, film, *wordless])
    assert_heard(captions_from_row(rows[whole.id, "transcript"]), truth)
    assert_heard(captions_from_row(rows["segment", "transcript"]), truth[1:2])
    assert [captions_from_row(rows[item.id, "transcript"]) for item in wordless] == [[], [], []]
    assert isinstance(rows[film.id, "transcript"], Absent)


def test_a_long_sound_is_cut_between_sentences_and_its_words_are_found(tmp_path):
    (videos := tmp_path / "videos").mkdir()
    truth = record(videos / "long.wav", [238.5, SENTENCES[1], 3, SENTENCES[2], 1])
    record(videos / "quiet.wav", [1])
    options = {"recipe": "modern", "stages": ["transcript"], "gpus": "none"}
    settings = {"transcript.model": "openai/whisper-tiny", "transcript.language": "en"}
    reelcache.extract_features(videos, tmp_path / "store", name="d", settings=settings, **options)
    data = reelcache.open(tmp_path / "store").dataset("d")
    assert_heard(stored_lines(data, "long.wav"), truth)
    assert stored_lines(data, "quiet.wav") == []
    [match] = reelcache.search(tmp_path / "store", "d", said="THE STORY", moments=True)["matches"]
    assert match["start"] == pytest.approx(truth[1].start, abs=0.5)


def test_it_runs_on_a_gpu(talk, gpu):
    item, truth = talk
    assert_heard(captions_from_row(run(TINY, [item], device=gpu)[item.id, "transcript"]), truth)


def test_a_batch_gets_the_languages_and_tokens_that_the_library_gives_each_sound(model):
    waves = [spoken(SENTENCES[0]), spoken("Muchas gracias por todo, buenas noches amigos.", "es")]
    library = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    decoded = model.decode(waves)
    for wave, found in zip(waves, decoded, strict=True):
        mels = processor(wave, sampling_rate=RATE, return_tensors="pt").input_features
        assert found.tokens == library.generate(mels, task="transcribe")[0].tolist()
    languages = [processor.decode(found.prompt[1]) for found in decoded]
    assert languages == ["<|en|>", "<|es|>"]


def test_what_is_skipped_or_goes_in_circles_is_heard_again_and_a_guess_is_dropped(model):
    """A stand-in for `decode` tells the sounds apart by their lengths."""
    tokenizer = hf.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    texts = {10: " la" * 99, 6: " one", 3: " two", 4: " three", 1: " Thank you."}

    class Scripted(whisper.Whisper):
        def __init__(self):
            vars(self).update(vars(model))

        def decode(self, waves):
            for seconds in (len(wave) // RATE for wave in waves):
                tokens = tokenizer.encode(texts[seconds], add_special_tokens=False)
                attention = np.eye(len(tokens), 50 * seconds)
                doubt = (0.4, -0.8) if seconds in (1, 4) else (0, 0)
                yield whisper.Decoded([0, 0], tokens, True, *doubt, attention)

    speech = [np.array([[0, 3], [5, 8], [10, 14]]) * RATE, np.array([[0, RATE]])]
    words, guess = Scripted().transcribe([np.zeros(14 * RATE)] * 2, speech)
    assert [(w.first // RATE, w.text) for w in words] == [(0, " one"), (5, " two"), (10, " three")]
    assert guess == []


def test_lines_end_at_sentences_and_pauses_also_in_a_script_without_spaces(model):
    tokenizer = hf.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    for language, text, expected in [
        ("en", " Ask Mr. Green. He knows", ["Ask Mr. Green.", "He", "knows"]),
        ("zh", "鸚鵡很好。我們走", ["鸚鵡很好。", "我們", "走"]),
    ]:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        prompt = [0, tokenizer.convert_tokens_to_ids(f"<|{language}|>")]
        samples = [*range(0, 1000 * len(tokens) - 1000, 1000), 5 * RATE]
        words = model._words(whisper.Decoded(prompt, tokens, True, 0, 0, None), samples)
        lines = list(transcriber.lines_of(words, np.array([[0, 2], [5, 6]]) * RATE, 100))
        assert [line.text for line in lines] == expected
        assert (lines[0].start, lines[1].end, *lines[2][1:]) == (100, 102, 105, 106)


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_the_detector_gives_what_the_librarys_model_gives():
    detector = VoiceDetector(transcriber.detector_file())
    samples = np.tile(np.pad(spoken(SENTENCES[0]), 9000), 10)
    import silero_vad

    own = silero_vad.load_silero_vad().audio_forward(torch.tensor(samples)[None], RATE)[0]
    np.testing.assert_allclose(detector.probabilities(samples), own, atol=1e-3)


@pytest.mark.long
def test_loading_the_detector_leaves_torch_its_threads():
    code = f"import torch, {VoiceDetector.__module__} as voice; torch.set_num_threads(2); "
    code += f"from {transcriber.__name__} import detector_file; "
    code += "voice.VoiceDetector(detector_file()); assert torch.get_num_threads() == 2"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_detectors_weights_are_in_the_fingerprint(tmp_path, monkeypatch):
    before = resolve_stages(TINY)["transcript"].fingerprint
    (tmp_path / "silero_vad/data").mkdir(parents=True)
    (tmp_path / "silero_vad/__init__.py").touch()
    (tmp_path / "silero_vad/data/silero_vad_16k.safetensors").write_text("another release's")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "silero_vad", raising=False)
    assert resolve_stages(TINY)["transcript"].fingerprint != before


def test_a_language_is_used_where_a_tuned_model_only_lists_its_languages(tmp_path):
    weights, path = resolve_stages(TINY)["transcript"].weights, tmp_path / "generation_config.json"
    path.write_text(json.dumps({"lang_to_id": (ids := weights.json(path.name)["lang_to_id"])}))
    tuned = replace(weights, files={**weights.files, path.name: path})
    model = whisper.Whisper(tuned, Runtime("transcript", torch.device("cpu")), "de")
    assert ids["<|de|>"] in model.decode([np.zeros(1000, np.float32)])[0].prompt


def test_a_wrong_language_or_model_is_refused_before_any_work():
    with pytest.raises(UsageError, match=r"language.*German"):
        resolve_stages({"transcript": TINY["transcript"] | {"language": "German"}})
    with pytest.raises(UsageError, match="no Whisper model"):
        resolve_stages({"transcript": {"model": models.bert()}})
