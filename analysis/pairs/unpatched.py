"""The design's cell means: how the model does with no patch, in each construction and condition."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from ..stats.intervals import Rule
from ..wording.parts import Part, Plot, Table
from . import families, several
from .tasks import TWO_ANSWERS, task_of
from .values import unedited_logp


def quantity(result: xr.Dataset) -> str:
    is_one_answer = task_of(result) is not TWO_ANSWERS
    return "log probability of the answer" if is_one_answer else "log odds of the right answer"


def means(result: xr.Dataset) -> pd.DataFrame:
    """A row for each construction and condition, with its `quantity`'s mean over families and its 95% interval."""
    first = next(iter(several.split(result).values()))  # tests' unpatched scores differ only by rounding
    is_one_answer = task_of(first) is not TWO_ANSWERS
    values = unedited_logp(first).squeeze("candidate") if is_one_answer else first["margin"]
    by_pair = pd.DataFrame(values.transpose("pair", "condition").values, families.pair_index(first))
    rows = []
    for construction in pd.unique(first["construction"].values):
        by_family = families.by_family(by_pair, pd.Series({construction: 1.0})).to_numpy().T
        summary = families.mean_effect(by_family, Rule.of(first.attrs))
        for condition, ends in zip(first["condition"].values, summary.T, strict=True):
            rows.append((construction, condition, by_family.shape[1], *ends))
    return pd.DataFrame(rows, columns=["construction", "condition", "families", "mean", "low", "high"])


def sections(result: xr.Dataset) -> Iterator[Part]:
    caption = f"The {quantity(result)} with no patch (nats), with 95% intervals over families"
    yield Table("unpatched", caption, means(result))
    yield Plot("unpatched_means", f"{caption}.", result)
