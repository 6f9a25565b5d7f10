"""Results as long tables, and several runs as one Dataset."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .cells import ResultError
from .patches import recipient
from .runs import Run


def tidy(dataset: xr.Dataset, *names: str) -> pd.DataFrame:
    """A row for each cell of these variables, with its labels, its text, and the result's model and evidence.

    Beside a patch, `prompt` is the recipient's. `Dataset.to_dataframe` would instead cross every dimension
    of every variable.
    """
    if not isinstance(dataset, xr.Dataset):
        raise ResultError('tidy takes one result and a variable\'s name, as in tidy(run.patching, "patched_logp").')
    if not names or not set(names) <= set(dataset.data_vars):
        raise ResultError(f"Name one or more of this result's variables: {', '.join(map(str, dataset.data_vars))}.")
    dims = dataset[names[0]].dims
    if other := next((name for name in names if set(dataset[name].dims) != set(dims)), None):
        raise ResultError(f"{names[0]} and {other} have different dimensions. Make a table of each.")
    columns = {}
    for name, values in dataset.reset_coords().data_vars.items():
        if name in dataset.coords or _is_text(values):
            beside = recipient(values) if "condition" in values.dims and "direction" in dims else values
            if set(beside.dims) <= set(dims) and name not in names:
                columns[name] = beside
    cells = xr.Dataset(columns | {name: dataset[name].reset_coords(drop=True) for name in names})
    table = cells.to_dataframe(dims).reset_index() if dims else cells.expand_dims("row").to_dataframe()
    stamp = {key: dataset.attrs[key] for key in ("model", "evidence") if key in dataset.attrs and key not in table}
    return table.assign(**stamp).reset_index(drop=True)


def _is_text(values: xr.DataArray) -> bool:
    return values.dtype.kind in "OUT"


def combine(runs: Iterable[Run | str | Path], result: str | None = None) -> xr.Dataset:
    """One result of each run, along a new dimension `run`, with every attribute as a coordinate along it.

    `result` names the result. By default it is each run's `patching`, or else its `current` one. Where a run
    lacks a label that another has, its numbers are NaN and its text is empty.
    """
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    paths = [run.path.resolve() for run in opened]
    if not opened or len(set(paths)) < len(paths):
        raise ResultError("combine takes a list of runs, each of them once.")
    datasets = [_result(run, result) for run in opened]
    if len(types := dict.fromkeys(dataset.attrs["result"] for dataset in datasets)) > 1:
        raise ResultError(f"These are different types of result ({', '.join(types)}). Name one with result=.")
    names = [path.name for path in paths]
    names = names if len(set(names)) == len(names) else [str(run.path) for run in opened]
    blanks = {name: "" for dataset in datasets for name, values in dataset.data_vars.items() if _is_text(values)}
    options: dict[str, Any] = {"data_vars": "all", "coords": "different", "compat": "equals", "join": "exact"}
    combined = xr.concat(_aligned(datasets, blanks), "run", fill_value=blanks, **options).assign_coords(run=names)
    combined.attrs = {}
    for key in dict.fromkeys(key for dataset in datasets for key in dataset.attrs):
        values = [dataset.attrs.get(key) for dataset in datasets]
        blank = "" if any(isinstance(value, str) for value in values) else np.nan
        name = f"run_{key}" if key in combined.variables else key  # a gate has a model dimension of its own
        combined.coords[name] = "run", [blank if value is None else value for value in values]
        if all(value == values[0] for value in values):
            combined.attrs[key] = values[0]
    return combined.drop_encoding()  # a kept encoding would cut longer labels short on saving


def _result(run: Run, name: str | None) -> xr.Dataset:
    if altered := run.altered():
        raise ResultError(f"{', '.join(altered)} changed after the run wrote it. See `patchstudy audit {run.path}`.")
    if name is None and {"confirmation", "exploration"} & {each.split("-")[0] for each in run.results}:
        return run.patching
    return run[name or run.current or "finished"]


def _aligned(datasets: list[xr.Dataset], blanks: dict[Any, str]) -> list[xr.Dataset]:
    """On the union of their labels, in the order of first use. xarray's own join would sort them."""
    indexed = [
        dataset.assign_coords({dim: range(size) for dim, size in dataset.sizes.items() if dim not in dataset.coords})
        for dataset in datasets
    ]
    labels: dict[Any, dict[Any, None]] = {}
    for dataset in indexed:
        for dim in dataset.dims:
            labels.setdefault(dim, {}).update(dict.fromkeys(dataset[dim].values.tolist()))
    ragged = {dim for dataset in indexed for dim, size in dataset.sizes.items() if size < len(labels[dim])}
    aligned = []
    for dataset in indexed:
        # A missing bool would read as True.
        flags = {n: v.astype(float) for n, v in dataset.data_vars.items() if v.dtype == bool and ragged & set(v.dims)}
        aligned.append(dataset.assign(flags).reindex({dim: [*labels[dim]] for dim in dataset.dims}, fill_value=blanks))
    return aligned
