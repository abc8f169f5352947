"""Chart geometry. Templates render the charts as SVG, so a page needs no script to show them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cisa.algorithms.clusters.space import COUNT_UPPER_BOUNDS
from cisa.algorithms.formatting import format_duration
from cisa.incidents.verdicts import format_time
from cisa.web.formatting import format_percent

GRID_SPACING = 0.25
AXIS_MARGIN = 0.12
MAX_LABELS = 8
LABEL_WIDTH = 0.25  # fraction of the x axis
LABEL_HEIGHT = 0.035  # fraction of the y axis
_PROFILE_LABELS = {
    "failure_share": "Targets that failed",
    "hosts_per_attempt": "Hosts per attempt",
    "services_per_attempt": "Services per attempt",
    "distinct_hosts": "Hosts",
    "distinct_services": "Services",
    "attempts": "Attempts",
    "max_rate": "Peak a second",
    "span_seconds": "Active for",
}

type Point = Mapping[str, Any]  # a cluster or a source in the monitor of the `clusters` algorithm


class LineChart(NamedTuple):
    y_max: float
    start_time: str
    end_time: str
    polylines: dict[str, str]  # SVG points in a 1000 by 100 view box, by CSS class


def build_line_chart(times: Sequence[int], series: Mapping[str, Sequence[float]]) -> LineChart | None:
    """Scale each of `series` to the view box. Return None if `times` spans no interval."""
    if len(times) < 2 or times[-1] <= times[0]:
        return None
    max_value = max(2, *map(max, series.values()))
    magnitude = 10 ** math.floor(math.log10(max_value))
    y_max = next(factor * magnitude for factor in (1, 2, 4, 6, 8, 10) if factor * magnitude >= max_value)
    x_coordinates = [1000 * (time - times[0]) / (times[-1] - times[0]) for time in times]
    polylines = {}
    for name, values in series.items():
        points = zip(x_coordinates, values, strict=True)
        polylines[name] = " ".join(f"{x:.1f},{100 - 100 * value / y_max:.1f}" for x, value in points)
    return LineChart(y_max, format_time(times[0]), format_time(times[-1]), polylines)


class Axis:
    """A scatter plot axis. Its limits are multiples of GRID_SPACING, so it is stable while points move."""

    def __init__(self, values: Sequence[float], *, is_inverted: bool = False) -> None:
        first_index = math.floor((min(values) - AXIS_MARGIN) / GRID_SPACING)
        last_index = math.ceil((max(values) + AXIS_MARGIN) / GRID_SPACING)
        self.ticks = [GRID_SPACING * index for index in range(first_index + 1, last_index)]
        self.midpoint = GRID_SPACING * (first_index + last_index) / 2
        self.length = GRID_SPACING * (last_index - first_index)
        self._start = GRID_SPACING * first_index
        self._end = GRID_SPACING * last_index
        if is_inverted:
            self._start, self._end = self._end, self._start

    def format_position(self, value: float) -> str:
        """Return the position of `value` on the axis as an SVG percentage."""
        return f"{(value - self._start) / (self._end - self._start):.2%}"


def build_axes(points: Sequence[Point]) -> dict[str, Axis]:
    return {
        "x": Axis([point["x"] for point in points] or [0]),
        "y": Axis([point["y"] for point in points] or [0], is_inverted=True),  # SVG's y grows downward
    }


def select_labelled_sources(points: Sequence[Point], axes: Mapping[str, Axis]) -> set[str]:
    """Return the addresses of the most distant outliers whose labels overlap no other outlier or label."""
    outliers = [point for point in points if not point["cluster"]]
    x_axis = axes["x"]
    y_axis = axes["y"]
    labelled_sources: set[str] = set()

    def overlaps_label(point: Point, other: Point) -> bool:
        """Check whether `other` overlaps the label of `point`, which extends toward the midpoint."""
        direction = 1 if point["x"] < x_axis.midpoint else -1
        x_offset = (other["x"] - point["x"]) / x_axis.length * direction
        if other["source"] in labelled_sources:
            overlaps_x = -LABEL_WIDTH < x_offset < 2 * LABEL_WIDTH  # its label can extend to either side
        else:
            overlaps_x = 0 < x_offset < LABEL_WIDTH
        return bool(overlaps_x and abs(other["y"] - point["y"]) < LABEL_HEIGHT * y_axis.length)

    for point in outliers:
        if len(labelled_sources) < MAX_LABELS and not any(overlaps_label(point, other) for other in outliers):
            labelled_sources.add(point["source"])
    return labelled_sources


def _format_feature_value(name: str, coordinate: float) -> str:
    """Convert `coordinate` back to the feature's unit. Counts are on a logarithmic scale."""
    if name == "failure_share":
        return format_percent(round(coordinate, 2))
    if name not in COUNT_UPPER_BOUNDS:
        return f"{coordinate:.2f}"
    value = COUNT_UPPER_BOUNDS[name] ** coordinate
    if name == "span_seconds":
        return format_duration(value) if coordinate else "1 second"
    rounded = float(f"{value:.2g}")
    suffix = "+" if coordinate >= 1 else ""
    return f"{rounded:,.0f}{suffix}"


def iter_profile_bars(coordinates: Mapping[str, float]) -> Iterator[tuple[str, float, str]]:
    """Yield each feature's label, its coordinate from 0 to 1, and its formatted value."""
    for name, label in _PROFILE_LABELS.items():
        yield label, coordinates[name], _format_feature_value(name, coordinates[name])
