import multiprocessing
import os
import shutil
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from reelcache.extract.media import container
from reelcache.extract.media.readers import stream
from reelcache.extract.media.readers.stream import Cursor
from reelcache.extract.media.requests import ShortSide
from reelcache.extract.media.sampling import Clips
from reelcache.extract.media.video import Video
from reelcache.features.common.errors import MediaError, UsageError
from tests.extract.videos import (
    H264,
    HEVC,
    assert_reads,
    awkward,  # noqa: F401
    cells,
    ffmpeg,
    shown_indices,
)

# ruff: noqa: F811

PLAYABLE = dict.fromkeys(
    [
        *("plain.mp4", "rotate90.mp4", "rotate180.mp4", "rotate270.mp4", "start_5s.mp4"),
        *("transport.ts", "bframes.mp4", "open_gop.mp4", "odd_size.mp4", "anamorphic.mp4"),
        *("hevc_10bit.mp4", "av1.mp4", "vp9_no_count.webm", "matroska.mkv", "mpeg4.avi"),
        *("animated.gif", "gray.mp4", "full_range.mp4", "full_range_vp9.webm", "bt709.mp4"),
        *("size_change.mkv", "cover_art.mp4", "no_audio.mp4", "surround.mp4"),
        "vidéo 動画 (1).mp4",
    ],
    range(100),
) | {
    "vfr.mp4": [*range(50), *range(50, 100, 5)],
    "edit_list.mp4": range(35, 100),
    "five_frames.mp4": range(5),
}
PATCHES = [(200, 40, 40), (40, 200, 40), (40, 40, 200), (32, 32, 32)]


@pytest.mark.parametrize("name", PLAYABLE)
def test_awkward_files_give_the_right_frames(awkward, name):
    frames = assert_reads(awkward(name), PLAYABLE[name])
    assert frames.shape[1:] == ((241, 321, 3) if name == "odd_size.mp4" else (240, 320, 3))
    patches = np.array([[88], [134], [58], [32]] if name == "gray.mp4" else PATCHES)
    assert np.abs(cells(frames, 2)[:, ::2] - patches).max() <= 8
    with Video(awkward(name)) as video:
        shown = np.array(PLAYABLE[name])
        assert video.times == pytest.approx((shown - shown[0]) / 25, abs=1e-3)
        indices = Clips(3, 4)(len(video)).ravel()
        assert shown_indices(video.frames(indices, size=(48, 64))) == shown[indices].tolist()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cover_only.mp4", "no video stream"),
        ("cut_off.mp4", "cut off.*4.0 s that its header promises"),
        ("cut_off.mkv", "cut off.*4.0 s that its header promises"),
        ("cut_off_no_index.mp4", "index .moov. is missing"),
        ("empty.mp4", "empty"),
    ],
)
def test_broken_files_are_refused_with_the_cause(awkward, name, cause):
    with pytest.raises(MediaError, match=f"{name} .*{cause}"):
        Video(awkward(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open_gop_hevc.mp4", HEVC),
        ("layered_hevc.mkv", HEVC + ":temporal-layers=1"),
        ("hevc.ts", HEVC),
        ("intra_refresh.mp4", H264 + " -x264-params intra-refresh=1"),
        ("interlaced.ts", H264 + " -flags +ildct+ilme"),
        ("fragmented.mp4", H264 + " -movflags frag_keyframe+empty_moov"),
        ("raw.h264", H264),
        ("h264.avi", H264),
        ("h264.flv", H264),
        ("vp8.webm", "-c:v libvpx -cpu-used 8 -b:v 500k"),
        ("mpeg2.mpg", "-c:v mpeg2video -q:v 2 -bf 2"),
        ("windows.wmv", "-c:v wmv2 -q:v 2"),
        ("opencv.mp4", "-c:v mpeg4 -q:v 2"),
        ("opencv.avi", "-c:v mpeg4 -q:v 2"),
        ("camera.avi", "-c:v mjpeg -q:v 2"),
        ("camera.mov", "-c:v mjpeg -q:v 2"),
        ("rate_90000.mp4", H264 + " -bsf:v h264_metadata=tick_rate=180000"),
        ("long_audio.mkv", "-f lavfi -i sine=d=9 -c:v copy -c:a pcm_s16le"),
        ("long_audio.avi", "-f lavfi -i sine=d=9 -c:v mpeg4 -q:v 2 -c:a pcm_s16le"),
    ],
)
def test_further_kinds_of_file(awkward, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(stream, "KEPT_PIXELS", 0)  # as with a long video
    ffmpeg("-i", awkward("no_audio.mp4"), options, tmp_path / name)
    assert_reads(tmp_path / name, range(100), threads=2)


def test_frames_stamped_in_decoding_order(awkward, tmp_path):
    ffmpeg("-i", awkward("bframes.mp4"), "-c copy -bsf:v setts=ts=DTS+1024", tmp_path / "a.mp4")
    assert_reads(tmp_path / "a.mp4", range(100))


def test_a_file_that_calls_every_frame_a_keyframe(awkward, tmp_path):
    (tmp_path / "a.mp4").write_bytes(awkward("bframes.mp4").read_bytes().replace(b"stss", b"free"))
    assert_reads(tmp_path / "a.mp4", range(100))


def test_a_cut_that_begins_in_an_open_group_of_pictures(awkward, tmp_path):
    ffmpeg("-i", awkward("open_gop.mp4"), "-ss 1 -c copy", tmp_path / "a.mkv")
    assert_reads(tmp_path / "a.mkv", range(30, 100))


def test_a_recording_that_starts_and_stops_anywhere(awkward, tmp_path):
    data = awkward("transport.ts").read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 8 : -100])
    with Video(tmp_path / "a.ts") as video:
        shown = shown_indices(video.frames(range(len(video))))
    assert shown[:70] == list(range(25, 95))


def test_a_browser_recording_with_a_variable_rate_that_stops_short(awkward, tmp_path):
    data = ffmpeg("-i", awkward("vfr.mp4"), "-c copy -f matroska -live 1 -")
    (tmp_path / "a.webm").write_bytes(data[:-10])
    assert_reads(tmp_path / "a.webm", PLAYABLE["vfr.mp4"][:-1])


def test_recordings_joined_end_to_end(awkward, tmp_path):
    (tmp_path / "a.ts").write_bytes(awkward("transport.ts").read_bytes() * 2)
    assert_reads(tmp_path / "a.ts", [*range(100)] * 2)


def test_a_tag_that_is_not_utf8(awkward, tmp_path):
    tags = "-metadata title=cafXX -metadata:s:v title=cafXX -write_crc32 0"
    ffmpeg("-i", awkward("plain.mp4"), "-c copy", tags, tmp_path / "a.mkv")
    data = (tmp_path / "a.mkv").read_bytes()
    (tmp_path / "a.mkv").write_bytes(data.replace(b"cafXX", b"caf\xe9\xff"))
    assert_reads(tmp_path / "a.mkv", range(100))


@pytest.mark.parametrize(("default", "frames"), [("0", 5), ("1", 100)])
def test_the_default_one_of_several_streams_is_read(awkward, tmp_path, default, frames):
    inputs = ("-i", awkward("five_frames.mp4"), "-i", awkward("no_audio.mp4"))
    options = f"-map 0 -map 1 -c copy -disposition:v 0 -disposition:v:{default} default"
    ffmpeg(*inputs, options, tmp_path / "a.mkv")
    assert_reads(tmp_path / "a.mkv", range(frames))


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((-1, 0, 0, 1), "hflip"),
        ((1, 0, 0, -1), "vflip"),
        ((0, 1, 1, 0), "transpose=cclock_flip"),
        ((0, -1, -1, 0), "transpose=clock_flip"),
    ],
)
def test_mirrored_display_matrices(awkward, tmp_path, matrix, stored):
    path = tmp_path / "a.mp4"
    ffmpeg("-i", awkward("five_frames.mp4"), f"-vf {stored}", H264, path)
    data = bytearray(path.read_bytes())
    a, b, c, d = (entry << 16 for entry in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    frames = assert_reads(path, range(5))
    assert np.abs(cells(frames, 2)[:, ::2] - PATCHES).max() <= 8


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_a_photo_is_one_upright_frame(awkward, tmp_path, name):
    with Video(awkward("plain.mp4")) as video:
        photo = Image.fromarray(video.frames([37])[0]).rotate(90, expand=True)
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to show it
    photo.save(tmp_path / name, exif=exif)
    assert_reads(tmp_path / name, [37])


@pytest.mark.parametrize("name", ["take:2.mp4", "100%d.jpg", "-a.MP4", "b\udce9.mp4", "x.m3u8"])
def test_a_name_is_only_a_name(awkward, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(awkward("five_frames.mp4"), name)
    assert_reads(name, range(5))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
def test_a_playlist_opens_nothing(awkward, tmp_path, monkeypatch, playlist, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(awkward("transport.ts"), "other.ts")
    (tmp_path / name).write_text(playlist)
    with pytest.raises(MediaError, match="not a video, sound or image"):
        Video(name)


def test_what_is_not_a_media_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "lfs.mp4").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {
        "pipe.mp4": "regular file",
        ".": "regular file",
        "x": "No such",
        "lfs.mp4": "lfs pull",
    }
    for name, cause in causes.items():
        with pytest.raises(MediaError, match=cause):
            Video(tmp_path / name)


def test_limits(awkward, tmp_path, monkeypatch):
    ffmpeg("-f lavfi -i color=s=32x32:r=1/3600:d=100000 -c:v mjpeg", tmp_path / "long.mkv")
    with pytest.raises(MediaError, match="28 hours; the limit is 24"):
        Video(tmp_path / "long.mkv")
    with Video(awkward("plain.mp4")) as video, pytest.raises(MediaError, match="limit is 8 GiB"):
        video.frames(range(100), size=(8000, 8000))
    monkeypatch.setattr(container, "MAX_PIXELS", 320 * 200)
    with pytest.raises(MediaError, match="320×240; the limit"):
        Video(awkward("plain.mp4"))


def test_indices_and_sizes(awkward):
    with Video(awkward("rotate90.mp4")) as video:
        assert shown_indices(video.frames([7, 5, 5, -1], size=(60, 100))) == [7, 5, 5, 99]
        assert video.frames([], size=(60, 100)).shape == (0, 60, 100, 3)
        assert video.frames([0], ShortSide(60)).shape == (1, 60, 80, 3)
        assert video.frames([0], ShortSide(600, longest=40)).shape == (1, 30, 40, 3)
        cropped = video.frames([9], ShortSide(60, crop=True))
        assert np.array_equal(cropped, video.frames([9], (60, 80))[:, :, 10:70])
        with pytest.raises(IndexError, match="frames 0 to 99, and no frame 100"):
            video.frames([100])
        for wrong in ({"indices": [0.5]}, {"size": 224}, {"size": (0, 1)}, {"filter": "pilow"}):
            with pytest.raises(UsageError):
                video.frames(**{"indices": [0], **wrong})
    with pytest.raises(UsageError, match="closed"):
        video.frames([0])


@pytest.mark.parametrize("size", [(112, 112), (300, 200)])
def test_filters_against_pillow(tmp_path, size):
    ffmpeg("-f lavfi -i testsrc2=s=322x242:d=0.04", H264, tmp_path / "a.mp4")
    with Video(tmp_path / "a.mp4") as video:
        expected = np.asarray(Image.fromarray(video.frames([0])[0]).resize(size[::-1], 3), int)
        assert np.array_equal(video.frames([0], size, "pillow")[0], expected)
        assert np.abs(video.frames([0], size)[0] - expected).mean() < 0.3


@pytest.mark.parametrize("name", ["bframes.mp4", "open_gop.mp4", "transport.ts", "hevc_10bit.mp4"])
def test_only_what_a_frame_needs_is_decoded(awkward, monkeypatch, name):
    decoded, decode = [], Cursor.decode

    def counting(*arguments):
        for number, frame in decode(*arguments):
            decoded.append(number)
            yield number, frame

    with Video(awkward(name)) as video:
        monkeypatch.setattr(Cursor, "decode", counting)
        assert shown_indices(video.frames([70])) == [70]
    assert len(decoded) <= 14


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_on_its_own(awkward):
    with Video(awkward("bframes.mp4"), threads=2) as video:
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(shown_indices(video.frames([60]))[0]), daemon=True
        )
        child.start()
        child.join(60)
        assert child.exitcode == 60
        assert shown_indices(video.frames([61])) == [61]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_an_hour_of_4k_in_bounded_memory(tmp_path):
    ffmpeg("-f lavfi -i color=s=3840x2160:r=30:d=1", H264, "-g 30", tmp_path / "second.mp4")
    ffmpeg("-stream_loop 3599 -i", tmp_path / "second.mp4", "-c copy", tmp_path / "hour.mp4")
    script = """if True:
        import sys
        from reelcache.extract.media.sampling import Clips
        from reelcache.extract.media.video import Video
        video = Video(sys.argv[1], threads=1)
        frames = video.frames(Clips()(len(video)).ravel(), (224, 224))
        peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
        print(len(video), len(frames), peak)"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "hour.mp4"])
    count, frames, kibibytes = map(int, output.split())
    assert (count, frames) == (108_000, 128)
    assert kibibytes < 400 * 1024


REAL_CLIPS = [
    *("6037747123.mp4", "anet_GGSY1Qvo990.mp4", "intel_asl_book.mkv", "intel_bottles.mp4"),
    *("intel_cars.mp4", "intel_people.mp4", "mmaction_test.avi", "mmaction_test.mp4"),
    *("nasa_13013.mp4", "no_duration.webm", "phone_ios9_rot90.mov", "skateboarding_dog.mp4"),
    "webcam_vfr.mov",
]


@pytest.mark.parametrize("name", REAL_CLIPS)
def test_real_clips_match_the_ffmpeg_program(shared, tmp_path, name):
    path = shared / "videos" / name
    with Video(path) as video:
        indices = np.unique([0, *Clips(4, 3)(len(video)).ravel(), len(video) - 1])
        frames = video.frames(indices, filter="pillow")
    # Asking for one past the end checks the count as well.
    select = "+".join(f"eq(n,{index})" for index in [*indices, len(video)])
    ffmpeg("-i", path, f"-vf select='{select}' -vsync 0 -pix_fmt rgb24", tmp_path / "%02d.ppm")
    # One clip has pixels that are not square; the others are left as they are.
    expected = [Image.open(file).resize(video.size[::-1]) for file in sorted(tmp_path.iterdir())]
    assert np.array_equal(frames, expected)


@pytest.mark.hub
def test_the_fast_filter_keeps_features(shared):
    import timm
    import torch

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    fast, plain = [], []
    for name in REAL_CLIPS[:8]:
        with Video(shared / "videos" / name) as video, av.open(video.path) as file:
            fast.append(video.frames([0], (224, 224))[0])
            photo = next(file.decode(video=0)).to_image()
            plain.append(np.asarray(photo.resize((224, 224), Image.Resampling.BICUBIC)))
    with torch.inference_mode():
        pixels = torch.from_numpy(np.stack(fast + plain)).permute(0, 3, 1, 2)
        features = network((pixels / 255 - 0.45) / 0.225)
    assert torch.cosine_similarity(*features.chunk(2)).min() >= 0.999
