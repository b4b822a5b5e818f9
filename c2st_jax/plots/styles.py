"""The look of each line. A method keeps its colour, and its variants differ in shade, dashes and marker."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_hex, to_rgb

# Twelve that can be told apart. Grey is kept for reference lines.
_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b"),
    *("#e377c2", "#17becf", "#bcbd22", "#000000", "#1b1f8a", "#0b6b5d"),
)
_MARKERS = "osD^vPX<>*h"
_DASHES = ("-", "--", "-.", ":")
_SHADE_RANGE = 0.4


class Style(NamedTuple):
    colour: str
    dashes: str
    marker: str
    muted: bool = False
    size: float = 4

    @property
    def keywords(self) -> dict:
        """For `plot`."""
        faint = {"linewidth": 1, "fillstyle": "none", "zorder": 1.9} if self.muted else {}
        return {"color": self.colour, "linestyle": self.dashes, "marker": self.marker, "markersize": self.size} | faint


def method_colour(method: str, order: Sequence[str]) -> str:
    return _COLOURS[order.index(method) % len(_COLOURS)]


def variant_style(colour: str, number: int, count: int, first_marker: int = 0) -> Style:
    if count > len(_DASHES):  # dashes alone no longer tell them apart, so they also go from dark to light
        shade = _SHADE_RANGE * (2 * number / (count - 1) - 1)
        colour = to_hex(tuple(np.array(to_rgb(colour)) * (1 - abs(shade)) + max(shade, 0)))
    return Style(colour, _DASHES[number % len(_DASHES)], _MARKERS[(first_marker + number) % len(_MARKERS)])


def line_styles(method_of: Mapping[str, str], order: Sequence[str], muted: Sequence[str] = ()) -> dict[str, Style]:
    """By the name of each line, given its method's."""
    styles = {}
    for line, method in method_of.items():
        siblings = [other for other, owner in method_of.items() if owner == method]
        style = variant_style(method_colour(method, order), siblings.index(line), len(siblings), order.index(method))
        styles[line] = style._replace(dashes="--", muted=True) if method in muted else style
    return styles
