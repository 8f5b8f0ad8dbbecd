"""The mean and the standard deviation of nested metrics over several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np


def average_metrics(by_seed: Sequence[Any]) -> Any:
    """Return the element-wise mean of equally structured metrics, in that structure."""
    first = by_seed[0]
    if first is None:
        return None
    if is_dataclass(first) and not isinstance(first, type):
        names = [name for name in vars(first) if name != "clips"]
        means = {name: average_metrics([getattr(m, name) for m in by_seed]) for name in names}
        return replace(first, **means)
    if isinstance(first, Mapping):
        return {key: average_metrics([metrics[key] for metrics in by_seed]) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map(average_metrics, zip(*by_seed, strict=True)))
    return fmean(by_seed)


def compute_deviations(by_seed: Sequence[Any]) -> Any:
    """Return the sample standard deviations as nested dicts, without clip counts or intervals."""
    first = by_seed[0]
    if first is None:
        return None
    if is_dataclass(first):
        names = [name for name in vars(first) if name != "clips" and not name.endswith("_interval")]
        return {name: compute_deviations([getattr(m, name) for m in by_seed]) for name in names}
    if isinstance(first, Mapping):
        return {key: compute_deviations([metrics[key] for metrics in by_seed]) for key in first}
    if isinstance(first, list):
        return list(map(compute_deviations, zip(*by_seed, strict=True)))
    if isinstance(first, tuple):  # A paired difference, followed by its interval.
        return compute_deviations([difference[0] for difference in by_seed])
    return float(np.std(by_seed, ddof=1))
