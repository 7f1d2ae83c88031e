import numpy as np
import pytest
import torch
import transformers as hf

from reelcache.features.common.rows import Absent
from tests.extract import models
from tests.extract.seeded import RATE, assert_close, chirp, item_of, pictures, row_of, write_media


@pytest.fixture
def sound(tmp_path):
    """The item, and its samples."""

    def write(seconds):
        samples = chirp(0, seconds)
        path = write_media(tmp_path / f"{seconds}.wav", sound=samples)
        return item_of(path), (samples / 32768).astype(np.float32)

    return write


def plain(folder, samples, rate=RATE):
    processor = hf.AutoFeatureExtractor.from_pretrained(folder)
    inputs = processor(samples, sampling_rate=rate, return_tensors="pt")
    return hf.AutoModel.from_pretrained(folder).requires_grad_(False), inputs


def test_ast_gives_the_mean_of_its_special_tokens(sound):
    item, samples = sound(1.0)
    model, inputs = plain(models.ast(), samples - samples.mean())
    expected = model(**inputs).last_hidden_state[0, :2].mean(0)
    assert_close(row_of("audio", item, model=models.ast())["features"], expected)


def test_one_window_is_the_start_of_a_longer_sound_as_in_pacs(sound):
    item, samples = sound(3.0)
    model, inputs = plain(models.ast(), samples)  # which cuts it
    row = row_of("audio", item, model=models.ast(), most_windows=1)
    assert_close(row["features"], model(**inputs).pooler_output[0])
    np.testing.assert_allclose(row["times"], [[0, 1.295]])


def test_whisper_hears_every_window_and_none_of_the_padding(sound):
    item, samples = sound(3.0)
    model, inputs = plain(models.whisper(), [samples[: 2 * RATE], samples[2 * RATE :]])
    steps = model.encoder(inputs["input_features"]).last_hidden_state.flatten(0, 1)[:150]
    row = row_of("audio", item, model=models.whisper())
    assert_close(row["features"], steps.mean(0))
    assert_close(row["windows"], steps.view(3, 50, -1).mean(1))
    np.testing.assert_allclose(row["times"], [[0, 1], [1, 2], [2, 3]])


@pytest.mark.parametrize("pad", [True, False])
def test_whisper_on_a_short_sound_with_and_without_its_padding(sound, pad):
    item, samples = sound(0.8)
    model, inputs = plain(models.whisper(), samples)
    encoder, spectrogram = model.encoder, inputs["input_features"]
    if not pad:  # an encoder whose window is one second
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(
            encoder.embed_positions.weight[:50]
        )
        encoder.config.max_source_positions, spectrogram = 50, spectrogram[..., :100]
    expected = encoder(spectrogram).last_hidden_state[0, :40].mean(0)
    assert_close(row_of("audio", item, model=models.whisper(), pad=pad)["features"], expected)


def test_a_long_sound_costs_a_bounded_number_of_windows(sound):
    row = row_of("audio", sound(24.0)[0], model=models.whisper(), most_windows=3, token_seconds=2)
    np.testing.assert_allclose(row["times"], [[0, 2], [8, 10], [16, 18]])


@pytest.mark.parametrize("name", ["ast", "whisper", "wav2vec2", "clap"])
def test_at_a_fixed_rate_entries_follow_the_sounds_length(sound, name):
    row = row_of("audio", sound(3.1)[0], model=getattr(models, name)(), fps=2, most_windows=1)
    assert "windows" not in row and {len(array) for array in row.values()} == {6}
    assert len(np.unique(row["features"], axis=0)) == 6
    np.testing.assert_allclose(row["times"], np.arange(6)[:, None] / 2 + [0, 0.5], atol=1e-4)


def test_at_one_entry_a_second_they_are_the_windows(sound):
    item, model = sound(3.0)[0], models.whisper()
    plain = row_of("audio", item, model=model)
    assert_close(row_of("audio", item, model=model, fps=1)["features"], plain["windows"])


def test_wav2vec2(sound):
    item, samples = sound(0.7)
    model, inputs = plain(models.wav2vec2(), samples)
    expected = model(**inputs).last_hidden_state[0].mean(0)
    assert_close(row_of("audio", item, model=models.wav2vec2())["features"], expected)


def test_clap_at_its_own_rate(sound):
    import soxr

    item, samples = sound(1.5)
    model, inputs = plain(models.clap(), soxr.resample(samples, RATE, 48_000), 48_000)
    expected = model.get_audio_features(**inputs).pooler_output[0]
    assert_close(row_of("audio", item, model=models.clap())["features"], expected, 1e-2)


def test_log_mel_statistics(sound):
    import librosa

    item, samples = sound(2.0)
    resampled = librosa.resample(samples, orig_sr=RATE, target_sr=22_050)
    power = librosa.feature.melspectrogram(y=resampled, n_fft=1024, hop_length=512, n_mels=64)
    decibels = librosa.power_to_db(power, top_db=None)
    row = row_of("audio", item, model="log-mel")
    assert_close(row["features"], np.concatenate([decibels.mean(1), decibels.std(1)]))
    assert row["windows"].shape == (2, 128)
    assert row_of("audio", item, model="log-mel", fps=3)["features"].shape == (6, 128)


@pytest.mark.parametrize("name", ["ast", "whisper", "wav2vec2", "clap", "log-mel"])
def test_a_sound_shorter_than_one_analysis_frame(sound, name):
    model = name if name == "log-mel" else getattr(models, name)()
    row = row_of("audio", sound(0.002)[0], model=model)
    assert np.isfinite(row["features"]).all() and row["features"].any()
    np.testing.assert_allclose(row["times"], [[0, 0.002]], atol=1e-4)


def test_a_video_without_sound_is_absent(tmp_path):
    silent = item_of(write_media(tmp_path / "silent.mkv", pictures(0)))
    assert isinstance(row_of("audio", silent, model=models.ast()), Absent)
