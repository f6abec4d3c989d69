"""A `space` and its values, between the text that tasks get and Optuna's numbers."""

from __future__ import annotations

import math

from optuna import distributions

from ..protocol.search import Dimension, Scale

DIGITS = 6  # of a range's width, so that values can be read and typed again
_MOST_DIGITS = 17


def distribution_of(dimension: Dimension) -> distributions.BaseDistribution:
    if dimension.scale is Scale.CHOICES:
        return distributions.CategoricalDistribution(dimension.choices)
    if dimension.scale is Scale.INT:
        return distributions.IntDistribution(int(dimension.low), int(dimension.high))
    return distributions.FloatDistribution(dimension.low, dimension.high, log=dimension.scale is Scale.LOG)


def parsed(dimension: Dimension, text: str) -> str | float:
    if dimension.scale is Scale.CHOICES:
        return text
    return int(text) if dimension.scale is Scale.INT else float(text)


def as_text(dimension: Dimension, value: str | float) -> str:
    if isinstance(value, str) or dimension.scale is Scale.INT:
        return str(value)
    narrowness = max(abs(dimension.low), abs(dimension.high)) / (dimension.high - dimension.low)
    digits = min(DIGITS + max(0, int(math.log10(narrowness))), _MOST_DIGITS)
    return repr(float(min(max(float(f"{value:.{digits}g}"), dimension.low), dimension.high)))
