"""Results as long tables, and several runs as one Dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import ResultError
from ..columns import prefixed, unprefixed
from .run import Run

EFFECT = ["effect_mean", "effect_low", "effect_high"]


def tidy(dataset: xr.Dataset, *names: str) -> pd.DataFrame:
    """A row for each cell of these variables, with its labels, its text, and the result's model and evidence.

    Beside a patch, `prompt` is the recipient's. `Dataset.to_dataframe` would instead cross every dimension
    of every variable.
    """
    if not isinstance(dataset, xr.Dataset):
        raise ResultError('tidy takes one result and a variable\'s name, as in tidy(run.patching, "patched_logp").')
    if not names or not all(isinstance(name, str) and name in dataset.data_vars for name in names):
        raise ResultError(f"Name one or more of this result's variables: {', '.join(map(str, dataset.data_vars))}.")
    dims = dataset[names[0]].dims
    if other := next((name for name in names if set(dataset[name].dims) != set(dims)), None):
        raise ResultError(f"{names[0]} and {other} have different dimensions. Make a table of each.")
    columns = {}
    for name, values in dataset.reset_coords().data_vars.items():
        if name in dataset.coords or _is_text(values):
            beside = values if "condition" in dims else _recipients(values, dataset)
            if set(beside.dims) <= set(dims) and name not in names:
                columns[name] = beside
    cells = xr.Dataset(columns | {name: dataset[name].reset_coords(drop=True) for name in names})
    table = cells.to_dataframe(dims).reset_index() if dims else cells.expand_dims("row").to_dataframe()
    stamp = {key: dataset.attrs[key] for key in ("model", "evidence") if key in dataset.attrs and key not in table}
    return table.assign(**stamp).reset_index(drop=True)


def _recipients(values: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """For each direction, the value in the condition that receives the patch, if the dataset still has that."""
    if "condition" not in values.dims or "direction" not in dataset.coords:
        return values
    conditions = dataset["direction"].reset_coords(drop=True).str.replace(".*_to_", "")
    if not conditions.isin(values["condition"]).all():
        return values
    return values.sel(condition=conditions).drop_vars("condition")


def _is_text(values: xr.DataArray) -> bool:
    return values.dtype.kind in "OUT"


def combine(runs: Iterable[Run | str | Path], result: str | None = None) -> xr.Dataset:
    """One result of each run, along a new dimension `run`, with every attribute as a coordinate along it.

    `result` names the result. By default it is each run's `patching`, or else its `current` one. Where a run
    lacks a label that another has, its numbers are NaN and its text is empty.
    """
    if isinstance(runs, Run | str | Path) or not (runs := list(runs)):
        raise ResultError('combine takes a list of runs, as in combine(["runs/a", "runs/b"]).')
    every = [run if isinstance(run, Run) else Run(run) for run in runs]
    opened = [*{run.path.resolve(): run for run in every}.values()]  # runs/latest repeats one of them
    datasets = [_result(run, result) for run in opened]
    if len(types := dict.fromkeys(dataset.attrs["result"] for dataset in datasets)) > 1:
        raise ResultError(f"These are different types of result ({', '.join(types)}). Name one with result=.")
    return unprefixed(along_runs([*map(prefixed, datasets)], names_of(opened)))


def names_of(runs: Sequence[Run]) -> list[str]:
    """Their folders' names, or else their paths."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def along_runs(datasets: list[xr.Dataset], names: list[str]) -> xr.Dataset:
    blanks = {
        name: "" for each in datasets for name, values in each.reset_coords().data_vars.items() if _is_text(values)
    }
    along = list(dict.fromkeys(name for dataset in datasets for name in dataset.coords if name not in dataset.dims))
    combined = xr.concat(
        _aligned(datasets, blanks), "run", data_vars="all", coords="minimal", join="exact", fill_value=blanks
    )
    for name in along:  # such as answer_sign, which needs no run dimension where the runs agree
        first = combined[name].isel(run=0)
        combined = combined.assign_coords({name: first if (combined[name] == first).all() else combined[name]})
    combined = combined.assign_coords(run=names)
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
        dataset.reset_coords().assign_coords(
            {dim: range(size) for dim, size in dataset.sizes.items() if dim not in dataset.coords}
        )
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


def by_run(combined: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Each run's part, with its stamp as attributes again, under its model's name or, if need be, a longer one."""
    parts = [combined.isel(run=index) for index in range(combined.sizes["run"])]
    parts = [own.assign_attrs({key: own[key].item() for key in own.coords if not own[key].dims}) for own in parts]
    names = [str(own.attrs["model"]).rstrip("/").rpartition("/")[2] for own in parts]
    for name, own in zip(names, parts, strict=True):
        yield name if names.count(name) == 1 else f"{name} ({own.attrs['run']})", own


def estimates(dataset: xr.Dataset) -> xr.Dataset | None:
    """`effect_mean` and its interval by estimate and contrast, which for surprisal are the garden-path costs."""
    if "cost_mean" in dataset.data_vars:
        names = {name.replace("effect", "cost"): name for name in EFFECT}
        costs = dataset[[*names]].sel(offset=0, drop=True).rename(names | {"construction": "contrast"})
        return costs.expand_dims(estimate=["cost"])
    if "effect_mean" not in dataset.data_vars:
        return None
    return dataset[EFFECT].sel(estimate=dataset["estimate"].isin(["cross", "random", "cost"]))
