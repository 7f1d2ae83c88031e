"""Charts and spectrograms, as images to embed."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from reelcache.features.common.rows import Array
from reelcache.pipelines.pages.rendering import embedded, embedded_jpeg

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ["#2160c4", "#d9730d", "#1d8a5b", "#9150c7", "#c73e5a", "#0f97ad", "#8a7422", "#6b7280"]
_GREY = "#5c6675"
_SPECTRUM_STEPS, _SPECTRUM_BANDS, _SPECTRUM_WINDOW, _DECIBELS = 1200, 128, 512, 70


def line_chart(
    lines: Mapping[str, Sequence[tuple[float, float]]], x_label: str, chosen: float
) -> str:
    """Named lines of (x, y) points, with a dashed mark at the `chosen` x."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.4, 3.1))
    axes = figure.add_axes((0.11, 0.15, 0.87, 0.72))
    axes.set_prop_cycle(color=_COLOURS)
    drawn = [
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, linewidth=1.6)[0]
        for points in lines.values()
    ]
    axes.axvline(chosen, color=_GREY, linestyle=(0, (3, 3)), linewidth=1)
    ticks = MaxNLocator(8, steps=[1, 2, 5, 10], integer=isinstance(chosen, int), min_n_ticks=1)
    axes.xaxis.set_major_locator(ticks)
    axes.set_xlabel(x_label, color=_GREY)
    axes.grid(axis="y", color="#e6e9ee")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#c9ced6")
    axes.tick_params(colors=_GREY, length=0, labelsize=9)
    legend = axes.legend(
        drawn, [f" {name}" for name in lines],  # a leading underscore would hide a name
        loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=4, frameon=False, fontsize=8.5,
        handlelength=1, handletextpad=0.2, borderaxespad=0, labelspacing=0.2,
    )  # fmt: skip
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    return _svg(figure)


def interval_chart(
    rows: Mapping[str, tuple[float, Sequence[float]]], x_label: str, marks: Mapping[str, float]
) -> str:
    """A dot with its interval for each name, from the top down, and a dashed line for each mark."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.4, 1.1 + 0.36 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for place, (value, interval) in enumerate(rows.values()):
        axes.plot(interval, [place] * 2, color=_COLOURS[0], alpha=0.45, linewidth=3)
        axes.plot(value, place, "o", color=_COLOURS[0])
    for x in marks.values():
        axes.axvline(x, color=_GREY, linestyle=(0, (3, 3)), linewidth=1)
    above = axes.secondary_xaxis("top")
    above.set_ticks(list(marks.values()), list(marks))
    above.spines["top"].set_visible(False)
    axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(x_label, color=_GREY, parse_math=False)
    axes.grid(axis="x", color="#e6e9ee")
    axes.spines[:].set_visible(False)
    for side in (axes, above):
        side.tick_params(colors=_GREY, length=0, labelsize=9)
    return _svg(figure)


def _svg(figure: "Figure") -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None}, transparent=True)
    return embedded("image/svg+xml", file.getvalue())


def spectrogram(samples: Array) -> str:
    """Time runs right and pitch up, with the low pitches stretched as the ear does."""
    from matplotlib import colormaps

    padded = np.pad(samples, _SPECTRUM_WINDOW // 2)
    starts_S = np.linspace(0, len(samples) - 1, _SPECTRUM_STEPS).astype(int)
    windows_SW = np.lib.stride_tricks.sliding_window_view(padded, _SPECTRUM_WINDOW)[starts_S]
    spectrum_SF = np.abs(np.fft.rfft(windows_SW * np.hanning(_SPECTRUM_WINDOW)))
    edges_B = np.linspace(0, 1, _SPECTRUM_BANDS, endpoint=False) ** 2 * spectrum_SF.shape[1]
    bands_SB = np.maximum.reduceat(spectrum_SF, edges_B.astype(int), axis=1)
    decibels_SB = 20 * np.log10(bands_SB / max(bands_SB.max(), 1e-3) + 1e-9)
    colours = colormaps["magma"](1 + decibels_SB.T[::-1] / _DECIBELS, bytes=True)
    return embedded_jpeg(colours[..., :3])
