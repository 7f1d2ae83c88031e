import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reelcache.extract.media.requests import ShortSide
from reelcache.extract.media.sampling import Clips, Rate, Segments, Spread, on_screen
from reelcache.extract.media.spans import frames_within

counts = st.integers(1, 40) | st.integers(1, 10**7)
few = st.integers(1, 32)


def test_hcrn_centres():
    assert Clips(frames=1)(300).ravel().tolist() == [33, 66, 100, 133, 166, 200, 233, 266]
    assert Clips()(300)[0].tolist() == list(range(25, 41))
    assert Clips(1)(5).tolist() == [[0] * 7 + [1, 2, 3] + [4] * 6]


@given(counts, few, few, st.sampled_from([Clips, Segments]))
def test_runs_are_consecutive_ordered_and_inside(count, clips, frames, kind):
    indices = kind(clips, frames)(count)
    assert indices.shape == (clips, frames)
    assert 0 <= indices.min() <= indices.max() < count
    assert (np.diff(indices, axis=0) >= 0).all()
    at_an_end = np.isin(indices[:, 1:], [0, count - 1])
    assert ((np.diff(indices, axis=1) == 1) | at_an_end).all()


@given(counts, few)
def test_clips_of_one_frame_are_the_centres_of_longer_clips(count, clips):
    assert np.array_equal(Clips(clips, 1)(count)[:, 0], Clips(clips)(count)[:, 8])


@given(st.integers(5, 10**6))
def test_tdn_segments(count):
    starts = [math.floor((i + Fraction(1, 2)) * (count - 4) / 8) for i in range(8)]
    assert Segments()(count).tolist() == [list(range(start, start + 5)) for start in starts]


@given(counts, few)
def test_spread_takes_the_middle_of_each_stretch(count, stretches):
    middles = (np.arange(stretches) + 0.5) * count / stretches
    assert np.abs(Spread(stretches)(count)[:, 0] + 0.5 - middles).max() <= 0.5 + 1e-6
    assert Spread(1)(count).tolist() == [[count // 2]]


@given(st.tuples(st.integers(100, 8000), st.integers(100, 8000)))
def test_short_side_keeps_the_aspect_within_its_bounds(size):
    height, width = ShortSide(800, longest=1333)(size)
    assert min(height, width) <= 800 and max(height, width) <= 1333
    assert min(height, width) == 800 or max(height, width) == 1333
    assert abs(height * size[1] - width * size[0]) <= max(size)


# Times in whole hundredths of a second: frames that last from 0.01 s to 5 s each.
clocks = st.lists(st.integers(1, 5) | st.integers(1, 500), min_size=1, max_size=60).map(np.cumsum)


@given(clocks, st.sampled_from([0.1, 0.5, 1, 2, 5, 25, 50]))
def test_a_fixed_rate_takes_the_frame_on_screen(ends, fps):
    on_screen_by_hundredth = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    times, length = np.append(0, ends[:-1]) / 100, ends[-1] / 100
    moments = Rate(fps).moments(0, length)
    assert len(moments) == 1 or abs(len(moments) - length * fps) <= 0.5 + 1e-9
    assert np.allclose(np.diff(moments), 1 / fps)
    expected = on_screen_by_hundredth[(moments * 100 + 1e-6).astype(int)]
    assert np.array_equal(on_screen(times, moments), expected)


@given(counts, few, st.data())
def test_a_run_of_a_fixed_rate_has_its_frame_in_the_middle(count, frames, data):
    shown = data.draw(st.integers(0, count - 1))
    (run,) = Rate(1, frames).around(np.array([shown]), count)
    assert len(run) == frames and run[frames // 2] == shown
    assert 0 <= run.min() <= run.max() < count


@given(clocks, st.data())
def test_a_span_holds_its_own_frames_and_at_most_the_one_on_screen_before(ends, data):
    starts = np.append(0, ends[:-1])
    start = data.draw(st.integers(0, ends[-1] - 1))
    end = data.draw(st.integers(start + 1, ends[-1]))
    within = set(frames_within((start / 100, end / 100), starts / 100, ends[-1] / 100))
    appearing = set(np.flatnonzero((start <= starts) & (starts < end)))
    visible = set(np.flatnonzero((start < ends) & (starts < end)))
    assert within and appearing <= within <= visible
    assert {i for i in visible if ends[i] - start > 25} <= within
