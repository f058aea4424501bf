"""Chart geometry in pixels, which a template renders as SVG, so that a report needs no matplotlib."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# report.css defines this many colours, followed by a grey for the remaining families.
COLOUR_COUNT = 10
GREY_INDEX = COLOUR_COUNT

_LEFT_MARGIN_PIXELS = 52
_RIGHT_MARGIN_PIXELS = 16
_TOP_MARGIN_PIXELS = 10
_BOTTOM_MARGIN_PIXELS = 42
_BINS_PER_TICK = 4


class ChartPoint(NamedTuple):
    x: float
    y: float
    row_index: int  # in the page's table
    colour_index: int = 0
    is_hollow: bool = False


@dataclass(frozen=True)
class ChartAxis:
    label: str
    ticks: list[float]
    start_pixel: float  # of the first tick
    end_pixel: float  # of the last tick

    def to_pixel(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(float(self.start_pixel + fraction * (self.end_pixel - self.start_pixel)), 1)


@dataclass
class Chart:
    width: int
    height: int
    x: ChartAxis
    y: ChartAxis
    points: list[ChartPoint] = field(default_factory=list)
    bars: list[tuple[float, float, int]] = field(default_factory=list)  # (low edge, high edge, count)
    # (colour index, vertices)
    lines: list[tuple[int, Iterable[tuple[float, float]]]] = field(default_factory=list)
    has_diagonal: bool = False


def compute_ticks(values: Iterable[float], min_step: float = 0.0) -> list[float]:
    """Return about six evenly spaced round numbers that enclose `values`."""
    values = list(values)
    low, high = min(values), max(values)
    raw_step = max((high - low) / 6, min_step, 1e-4 * max(abs(low), abs(high))) or 1.0
    power = 10.0 ** math.floor(math.log10(raw_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= raw_step)
    first_index = math.floor(low / step)
    last_index = max(math.ceil(high / step), first_index + 1)
    return [float(f"{index * step:.10g}") for index in range(first_index, last_index + 1)]


def build_histogram(values: Sequence[float], label: str) -> Chart:
    ticks = compute_ticks(values)
    edges = np.linspace(ticks[0], ticks[-1], _BINS_PER_TICK * (len(ticks) - 1) + 1)
    counts = np.histogram(np.clip(values, ticks[0], ticks[-1]), edges)[0]
    chart = _create_empty_chart(
        (340, 200), (label, ticks), ("molecules", compute_ticks([0, counts.max()], min_step=1))
    )
    chart.bars = [bar for bar in zip(edges, edges[1:], counts.tolist(), strict=False) if bar[2]]
    return chart


def build_scatter_chart(
    points: list[ChartPoint], x_label: str, y_label: str, has_diagonal: bool = False
) -> Chart:
    """Build a scatter plot of `points`. With `has_diagonal`, both axes share one range."""
    xs, ys = [point.x for point in points], [point.y for point in points]
    x_ticks, y_ticks = map(compute_ticks, (xs + ys, xs + ys) if has_diagonal else (xs, ys))
    chart = _create_empty_chart((460, 440 if has_diagonal else 260), (x_label, x_ticks), (y_label, y_ticks))
    chart.points = points
    chart.has_diagonal = has_diagonal
    return chart


def build_line_chart(lines: Sequence[tuple[np.ndarray, np.ndarray]], x_label: str, y_label: str) -> Chart:
    xs, ys = (np.concatenate(coordinates) for coordinates in zip(*lines, strict=True))
    chart = _create_empty_chart((700, 300), (x_label, compute_ticks(xs)), (y_label, compute_ticks([0, *ys])))
    chart.lines = [(colour_index, list(zip(*line, strict=True))) for colour_index, line in enumerate(lines)]
    return chart


def assign_family_colours(families: Iterable[str]) -> Mapping[str, int]:
    """Return a colour index for each of the most frequent families; others and '' use `GREY_INDEX`."""
    most_frequent_families = Counter(filter(None, families)).most_common(COLOUR_COUNT)
    return {name: colour_index for colour_index, (name, _) in enumerate(most_frequent_families)}


def _create_empty_chart(
    size: tuple[int, int], x_axis: tuple[str, list[float]], y_axis: tuple[str, list[float]]
) -> Chart:
    width, height = size
    return Chart(
        width,
        height,
        ChartAxis(*x_axis, _LEFT_MARGIN_PIXELS, width - _RIGHT_MARGIN_PIXELS),
        ChartAxis(*y_axis, height - _BOTTOM_MARGIN_PIXELS, _TOP_MARGIN_PIXELS),
    )
