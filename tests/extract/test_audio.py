import numpy as np
import pytest

from reelcache.extract.media.audio import read_sound
from reelcache.extract.media.video import Video
from reelcache.features.common.errors import AbsentError, MediaError
from tests.extract.videos import H264, awkward, ffmpeg  # noqa: F401

# ruff: noqa: F811

RATE = 16000


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.mark.parametrize("name", ["plain.mp4", "cover_art.mp4", "cover_only.mp4", "surround.mp4"])
def test_the_tone_is_heard(awkward, name):
    sound = read_sound(awkward(name), RATE)
    (samples,) = sound.windows
    assert samples.dtype == np.float32
    assert sound.times[0] == pytest.approx([0, 4], abs=0.03)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert samples.std() > 0.02


@pytest.mark.parametrize(
    "suffix", ["wav", "mp3", "flac", "ogg", "opus", "m4a", "aac", "wma", "aiff"]
)
@pytest.mark.parametrize("seconds", [0.1, 2])
def test_sound_files(tmp_path, suffix, seconds):
    ffmpeg(f"-f lavfi -i sine=d={seconds} -ac 2", tmp_path / f"a.{suffix}")
    (samples,) = read_sound(tmp_path / f"a.{suffix}", RATE).windows
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.06)
    assert pitch(samples) == pytest.approx(440, abs=10)


@pytest.mark.long  # importing librosa takes seconds
def test_stereo_matches_librosa(tmp_path):
    librosa = pytest.importorskip("librosa")
    ffmpeg("-f lavfi -i aevalsrc=0.5*sin(900*t)|random(0)-0.5:d=4", tmp_path / "a.wav")
    expected, _ = librosa.load(tmp_path / "a.wav", sr=RATE)
    assert read_sound(tmp_path / "a.wav", RATE).windows[0] == pytest.approx(expected, abs=1e-4)


def test_no_sound_and_half_a_download(awkward):
    with pytest.raises(AbsentError, match=r"no_audio\.mp4 has no audio stream"):
        read_sound(awkward("no_audio.mp4"), RATE)
    for name in ("cut_off.mp4", "cut_off.mkv"):
        with pytest.raises(MediaError, match="cut off"):
            read_sound(awkward(name), RATE)


def test_windows(tmp_path):
    ffmpeg("-f lavfi -i anoisesrc=d=9.5:r=16000", tmp_path / "a.wav")
    (whole,) = read_sound(tmp_path / "a.wav", RATE).windows
    every = read_sound(tmp_path / "a.wav", RATE, window=1)
    assert np.array_equal(np.concatenate(every.windows), whole)
    assert every.times[-1].tolist() == [9, 9.5]
    few = read_sound(tmp_path / "a.wav", RATE, window=1, max_windows=2)
    assert few.times.tolist() == [[0, 1], [5, 6]]
    assert np.array_equal(few.windows[1], whole[5 * RATE : 6 * RATE])


def test_sound_shorter_than_any_window(tmp_path):
    ffmpeg("-f lavfi -i sine=d=0.002", tmp_path / "a.wav")
    assert [len(w) for w in read_sound(tmp_path / "a.wav", RATE, window=10).windows] == [32]


def test_the_default_one_of_several_tracks_is_read(tmp_path):
    inputs = "-f lavfi -i sine=300:d=1 -f lavfi -i sine=700:d=1 -map 0 -map 1"
    ffmpeg(inputs, "-disposition:a:0 0 -disposition:a:1 default", tmp_path / "a.mka")
    assert pitch(read_sound(tmp_path / "a.mka", RATE).windows[0]) == pytest.approx(700, abs=2)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.mp4"])
def test_a_flash_and_its_bang_share_one_time(tmp_path, name):
    picture = "-f lavfi -i color=s=32x32:d=3,negate=enable='gte(t,2)'"
    late_sound = "-itsoffset 0.5 -f lavfi -i aevalsrc='gte(t,1.5)*sin(3000*t)':d=2.5"
    ffmpeg(picture, late_sound, H264, "-output_ts_offset 7", tmp_path / name)
    with Video(tmp_path / name) as video:
        flash = video.times[video.frames(range(len(video))).mean((1, 2, 3)).argmax()]
    sound = read_sound(tmp_path / name, RATE)
    bang = sound.times[0, 0] + (np.abs(sound.windows[0]) > 0.5).argmax() / RATE
    assert flash == pytest.approx(2, abs=0.05)
    assert bang == pytest.approx(flash, abs=0.01)


def test_a_pause_in_the_recording_is_silence(tmp_path):
    ffmpeg("-f lavfi -i sine=d=3,aselect='not(between(t,1,2))' -c:a flac", tmp_path / "a.mka")
    seconds = read_sound(tmp_path / "a.mka", RATE, window=0.6).windows
    assert [window.std() > 0.01 for window in seconds[:5]] == [True, True, False, True, True]


def test_channels_and_rate_that_change_midway(tmp_path):
    first = ffmpeg("-f lavfi -i sine=300:d=1:r=48000 -ac 2 -f mp2 -")
    second = ffmpeg("-f lavfi -i sine=700:d=1:r=32000 -ac 1 -f mp2 -")
    (tmp_path / "a.mp2").write_bytes(first + second)
    windows = read_sound(tmp_path / "a.mp2", RATE, window=1).windows
    assert [pitch(window) for window in windows[:2]] == pytest.approx([300, 700], abs=2)


def test_real_sound_matches_the_ffmpeg_program(shared):
    for path in [shared / "videos" / "6037747123.mp4", shared / "esc10" / "1-17150-A.ogg"]:
        expected = np.frombuffer(ffmpeg("-i", path, "-ac 1 -ar 44100 -f s16le -"), np.int16) / 2**15
        (samples,) = read_sound(path, 44100).windows
        assert len(samples) == pytest.approx(len(expected), abs=1024)
        assert np.abs(samples[:200_000].clip(-1, 1) - expected[:200_000]).max() < 1e-3
