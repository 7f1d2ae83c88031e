"""Pictures, animations and folders of frames."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from benchmarks.support.whole_results import decode
from reelcache.extract.media import container
from reelcache.extract.media.readers import stills
from reelcache.extract.media.requests import FrameRequest, Frames, SoundRequest
from reelcache.extract.media.sampling import Rate, Spread
from reelcache.extract.media.video import Video
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store.legacy.pictures import was_misread

pillow_heif.register_heif_opener()

CORNERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [120, 120, 120]]], np.uint8)
PHOTO = Image.fromarray(CORNERS.repeat(32, 0).repeat(48, 1))
NOISE = np.random.default_rng(0).integers(0, 256, (8, 96, 128, 3), np.uint8)


def read(path):
    with Video(path) as video:
        return video.frames(range(len(video)))


def assert_shows(path, expected, levels=6):
    (frame,) = read(path)
    expected = np.asarray(expected, int)
    assert frame.shape == expected.shape
    assert np.abs(frame - expected)[8::32, 8::32].max() <= levels


def greys(count):
    return [Image.new("RGB", (32, 24), (20 * number,) * 3) for number in range(count)]


def numbers(frames):
    return np.rint(frames.mean((1, 2, 3)) / 20).tolist()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.png", "RGB"), ("a.png", "RGBA"), ("a.jpg", "RGB"), ("a.jpg", "CMYK")),
        *(("a.tif", "RGB"), ("a.tif", "CMYK"), ("a.bmp", "RGB"), ("a.webp", "RGB")),
        *(("a.gif", "RGB"), ("a.avif", "RGB"), ("a.heic", "RGB")),
    ],
)
def test_a_picture_is_one_frame_without_sound(tmp_path, name, mode):
    PHOTO.convert(mode).save(tmp_path / name)
    path = (tmp_path / name).rename(tmp_path / "named wrongly.mp4")
    assert_shows(path, PHOTO)
    assert isinstance(decode(path, [SoundRequest(8000)])[SoundRequest(8000)], Absent)
    assert was_misread(path) == (name in ("a.avif", "a.heic"))


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.avif", "a.heic"])
def test_every_orientation(tmp_path, name):
    for orientation in range(1, 9):
        photo = PHOTO.copy()
        photo.getexif()[0x0112] = orientation
        photo.save(tmp_path / name, exif=photo.getexif().tobytes())
        assert_shows(tmp_path / name, ImageOps.exif_transpose(photo))


def test_a_heic_stored_in_tiles(tmp_path):
    PHOTO.resize((192, 128), 0).save(tmp_path / "a.heic", tile_size=64)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    assert_shows(tmp_path / "a.heic", PHOTO.resize((192, 128), 0))


@pytest.mark.parametrize(
    ("name", "scale", "kind"),
    [("a.png", 257, "u2"), ("a.tif", 257, "u2"), ("a.tif", 1 / 255, "f4")],
)
def test_deep_grey_keeps_its_range(tmp_path, name, scale, kind):
    grey = PHOTO.convert("L")
    Image.fromarray((np.asarray(grey, float) * scale).astype(kind)).save(tmp_path / name)
    assert_shows(tmp_path / name, grey.convert("RGB"), levels=0)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.gif", "a.tif", "a.avif"])
def test_what_is_transparent_is_white(tmp_path, name):
    picture, expected = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    for image in (picture, expected):
        image.paste("black", (0, 0, 32, 64))
    picture.save(tmp_path / name)
    assert_shows(tmp_path / name, expected)
    assert was_misread(tmp_path / name) == (name != "a.gif")


def test_an_hdr_picture_is_tone_mapped(tmp_path):
    white = Image.new("RGB", (64, 64), (148,) * 3)  # 203 nits in PQ
    tags = PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes([9, 16, 0, 1]))
    white.save(tmp_path / "a.png", pnginfo=tags)
    white.save(tmp_path / "a.heic", color_primaries=9, transfer_characteristics=16)
    for path in tmp_path.iterdir():
        assert_shows(path, np.full((64, 64, 3), 226), levels=3)
        assert was_misread(path)


def test_a_printing_resolution_stretches_nothing(tmp_path):
    for name in ("a.jpg", "a.png"):
        PHOTO.save(tmp_path / name, dpi=(200, 100))
        assert_shows(tmp_path / name, PHOTO)
        assert was_misread(tmp_path / name)


@pytest.mark.parametrize("kept", [0, 10**6])
@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.avif"])
def test_an_animation_has_each_frame_at_its_time(tmp_path, monkeypatch, name, kept):
    monkeypatch.setattr(stills, "KEPT_PIXELS", kept)
    first, *rest = greys(5)
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[40, 60, 900, 200, 800])
    with Video(tmp_path / name) as video:
        assert video.times.tolist() == [0, 0.04, 0.1, 1, 1.2]
        for indices in ([0, 1, 2, 3, 4], [3], [4, 1, 1]):
            assert numbers(video.frames(indices)) == indices
    request = FrameRequest(Rate(2))
    assert decode(tmp_path / name, [request])[request].indices.ravel().tolist() == [2, 2, 4, 4]
    assert was_misread(tmp_path / name) == (name == "a.avif")


def test_a_gif_without_delays(tmp_path):
    first, *rest = map(Image.fromarray, NOISE)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest)
    assert Video(tmp_path / "a.gif").times == pytest.approx(np.arange(8) / 10)
    assert was_misread(tmp_path / "a.gif")
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, loop=0)
    assert not was_misread(tmp_path / "a.gif")


def test_which_further_pictures_are_frames(tmp_path):
    first, *rest = greys(4)
    first.save(tmp_path / "poster.png", save_all=True, append_images=rest, default_image=True)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[first.reduce(2), *rest])
    first.save(tmp_path / "views.jpg", "MPO", save_all=True, append_images=rest)
    for name, pictures in {"a.mjpeg": [first, *rest], "preview.jpg": [first, PHOTO]}.items():
        with (tmp_path / name).open("wb") as file:
            for picture in pictures:
                picture.save(file, "JPEG")
    assert {path.name: numbers(read(path)) for path in tmp_path.iterdir()} == {
        "views.jpg": [0],
        "preview.jpg": [0],
        "poster.png": [1, 2, 3],
        "pages.tif": [0, 1, 2, 3],
        "a.mjpeg": [0, 1, 2, 3],
    }
    revised = [path.name for path in sorted(tmp_path.iterdir()) if was_misread(path)]
    assert revised == ["a.mjpeg", "pages.tif"]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif", "a.webp", "a.tif", "a.avif", "a.heic"])
def test_half_a_picture_is_refused(tmp_path, name):
    Image.fromarray(NOISE[0]).save(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(MediaError, match="cut off"):
        Video(tmp_path / name)
    assert was_misread(tmp_path / name) == (name in ("a.avif", "a.heic"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_an_overwritten_picture_is_refused(tmp_path, name):
    Image.fromarray(NOISE[0]).save(tmp_path / name, progressive=True)
    data = bytearray((tmp_path / name).read_bytes())
    data[3000:4000] = bytes(1000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MediaError, match="damaged"):
        Video(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif", "a.webp", "a.tif", "a.bmp"])
def test_any_header_gives_frames_or_a_reason(tmp_path, monkeypatch, name):
    monkeypatch.setattr(container, "MAX_PIXELS", 10**5)
    (first, *rest), path, random = greys(3), tmp_path / name, np.random.default_rng(0)
    first.save(path, **({} if name in ("a.jpg", "a.bmp") else {"append_images": rest}))
    whole, request = np.frombuffer(path.read_bytes(), np.uint8), FrameRequest(Spread(3), (8, 8))
    for _ in range(40):
        data = whole.copy()
        data[random.integers(4, min(len(data), 200), 3)] = random.integers(256, size=3)
        path.write_bytes(data.tobytes())
        assert was_misread(path) in (0, 1)
        assert isinstance(decode(path, [request])[request], Frames | Failure)


def test_a_picture_past_the_limit(tmp_path, monkeypatch):
    PHOTO.save(tmp_path / "a.png")
    monkeypatch.setattr(container, "MAX_PIXELS", 1000)
    with pytest.raises(MediaError, match="96×64; the limit"):
        Video(tmp_path / "a.png")


def test_a_folder_of_frames(tmp_path):
    for number, grey in enumerate(greys(12)):
        grey.reduce(1 + number % 2).save(
            tmp_path / f"frame{number}.{'JPG' if number % 3 else 'png'}"
        )
    (tmp_path / "._frame1.png").write_bytes(b"left by macOS")
    with Video(tmp_path, threads=2) as video:
        assert video.size == (24, 32)
        assert numbers(video.frames(range(12))) == list(range(12))
    timed = FrameRequest(Rate(1)), FrameRequest(Spread(3), span=(0, 0.2))
    results = decode(tmp_path, [FrameRequest(Spread(3)), SoundRequest(8000), *timed])
    assert numbers(results[FrameRequest(Spread(3))].pixels) == [2, 6, 10]
    assert isinstance(results[SoundRequest(8000)], Absent)
    assert all("without a frame rate" in results[request].reason for request in timed)
    assert not was_misread(tmp_path)
    (tmp_path / "frame6.png").write_bytes(b"")
    with pytest.raises(MediaError, match=r"frame6\.png, that is empty"):
        read(tmp_path)


def test_a_stated_rate_gives_frames_a_clock_and_is_part_of_their_digest(tmp_path):
    (clip := tmp_path / "show" / "clip").mkdir(parents=True)
    for number, grey in enumerate(greys(12), 1):
        grey.save(clip / f"{number:05}.png")
    digests = {remembered_digest(clip)}
    timed = FrameRequest(Rate(1)), FrameRequest(Spread(2), span=(1, 2))
    for folder, rate, expected in [
        (tmp_path, "3\n", [[1, 4, 7, 10], [3, 5]]),
        (clip, "\ufeff12/2\r\n", [[3, 9], [7, 10]]),  # the nearer file holds
    ]:
        (folder / "frame_rate.txt").write_text(rate)
        results = decode(clip, timed)
        assert [numbers(results[request].pixels) for request in timed] == expected
        digests.add(remembered_digest(clip))
    assert len(digests) == 3
    (clip / "00005.png").unlink()
    assert "lacks frames after 00004.png" in decode(clip, timed)[timed[0]].reason
    for rate in ("fast", "0", "1/0", "", "nan"):
        (clip / "frame_rate.txt").write_text(rate)
        assert "frames a second" in decode(clip, timed)[timed[0]].reason
