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
from ..spec.tests import Read
from ..stored import tests_of
from ..surprisal.layout import lacks_grids, without_grid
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
    for other in names:
        if set(dataset[other].dims) != set(dims):
            raise ResultError(f"{names[0]} and {other} have different dimensions. Make a table of each.")
    columns = {}  # the labels and text that describe a cell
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
    # A direction is named "donor_to_recipient", and this keeps its last part.
    conditions = dataset["direction"].reset_coords(drop=True).str.replace(".*_to_", "")
    if not conditions.isin(values["condition"]).all():
        return values
    return values.sel(condition=conditions).drop_vars("condition")


def _is_text(values: xr.DataArray) -> bool:
    return values.dtype.kind in "OUT"  # objects, and numpy's two types of string


def combine(runs: Iterable[Run | str | Path], result: str | None = None) -> xr.Dataset:
    """One result of each run, along a new dimension `run`, with every attribute as a coordinate along it.

    `result` names the result. By default it is each run's `patching`, or else its `current` one. Where a run
    lacks a label that another has, its numbers are NaN and its text is empty.
    """
    given = [] if isinstance(runs, Run | str | Path) else list(runs)
    if not given:
        raise ResultError('combine takes a list of runs, as in combine(["runs/a", "runs/b"]).')
    opened = [run if isinstance(run, Run) else Run(run) for run in given]
    by_folder = {run.path.resolve(): run for run in opened}  # runs/latest repeats one of them
    distinct = list(by_folder.values())
    datasets = [_result(run, result) for run in distinct]
    types = dict.fromkeys(dataset.attrs["result"] for dataset in datasets)
    if len(types) > 1:
        raise ResultError(f"These are different types of result ({', '.join(types)}). Name one with result=.")
    if any(map(lacks_grids, datasets)):  # or else that run's grids would be empty, as if it had no pairs
        datasets = [without_grid(dataset) for dataset in datasets]
    return unprefixed(along_runs([prefixed(dataset) for dataset in datasets], names_of(distinct)))


def names_of(runs: Sequence[Run]) -> list[str]:
    """Name the runs by their folders or, if two folders have the same name, by their paths."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def along_runs(datasets: list[xr.Dataset], names: list[str]) -> xr.Dataset:
    """Stack results along a new dimension `run`, labelled by `names`. What one lacks is NaN, or empty text."""
    _require_same_outcomes(datasets)
    blanks: dict[Any, str] = {}  # what fills each variable of text
    for dataset in datasets:
        blanks |= {name: "" for name, values in dataset.reset_coords().data_vars.items() if _is_text(values)}
    aligned = _aligned(datasets, blanks)
    combined = xr.concat(aligned, "run", data_vars="all", coords="minimal", join="exact", fill_value=blanks)
    combined = _with_coordinates_restored(combined, datasets).assign_coords(run=names)
    _set_attributes(combined, datasets)
    return combined.drop_encoding()  # a kept encoding would cut longer labels short on saving


def _require_same_outcomes(datasets: list[xr.Dataset]) -> None:
    """Refuse results that would put effects in different outcomes in one cell."""
    by_test: dict[str, set[str]] = {}
    for dataset in datasets:
        for name, test in (
            tests_of(dataset).items() if {"effect_mean", "faithfulness", "read_mean"} & set(dataset) else ()
        ):
            by_test.setdefault(name, set()).add(test.read if isinstance(test, Read) else test.outcome)
    for outcomes in by_test.values():
        if len(outcomes) > 1:
            raise ResultError(
                f"These runs have different outcomes ({', '.join(sorted(outcomes))}), which share no scale. "
                "Take runs of one outcome."
            )


def _with_coordinates_restored(combined: xr.Dataset, datasets: list[xr.Dataset]) -> xr.Dataset:
    """Make coordinates again of those that were stacked as data, such as `answer_sign`.

    One on which the runs agree loses its `run` dimension.
    """
    names = dict.fromkeys(name for dataset in datasets for name in dataset.coords if name not in dataset.dims)
    for name in names:
        first = combined[name].isel(run=0)
        runs_agree = (combined[name] == first).all()
        combined = combined.assign_coords({name: first if runs_agree else combined[name]})
    return combined


def _set_attributes(combined: xr.Dataset, datasets: list[xr.Dataset]) -> None:
    """Give `combined` each of the runs' attributes as a coordinate along `run`, and as an attribute if they agree."""
    combined.attrs = {}
    for key in dict.fromkeys(key for dataset in datasets for key in dataset.attrs):
        values = [dataset.attrs.get(key) for dataset in datasets]
        blank = "" if any(isinstance(value, str) for value in values) else np.nan
        name = f"run_{key}" if key in combined.variables else key  # a gate already has a dimension `model`
        combined.coords[name] = "run", [blank if value is None else value for value in values]
        if all(value == values[0] for value in values):
            combined.attrs[key] = values[0]


def _result(run: Run, name: str | None) -> xr.Dataset:
    """A run's result of this name, or else its patching or its current one. An altered run is refused."""
    if altered := run.altered():
        raise ResultError(f"{', '.join(altered)} changed after the run wrote it. See `patchstudy audit {run.path}`.")
    if name is None and {"confirmation", "exploration"} & {each.split("-")[0] for each in run.results}:
        return run.patching
    return run[name or run.current or "finished"]


def _aligned(datasets: list[xr.Dataset], blanks: dict[Any, str]) -> list[xr.Dataset]:
    """Reindex the datasets on the union of their labels, in the order of first use. xarray's join would sort them.

    Coordinates that index nothing become data, so that they are filled and stacked too.
    """
    indexed = []
    for dataset in datasets:
        indexes = {dim: dataset[dim].variable for dim in dataset.dims}  # xarray numbers one that has no labels
        indexed.append(dataset.reset_coords().assign_coords(indexes))

    labels: dict[Any, dict[Any, None]] = {}  # for each dimension, as an ordered set
    for dataset in indexed:
        for dim in dataset.dims:
            labels.setdefault(dim, {}).update(dict.fromkeys(dataset[dim].values.tolist()))
    ragged = {dim for dataset in indexed for dim, size in dataset.sizes.items() if size < len(labels[dim])}

    aligned = []
    for dataset in indexed:
        # Booleans that may get a gap become floats, since a missing one would read as True.
        floats = {
            name: values.astype(float)
            for name, values in dataset.data_vars.items()
            if values.dtype == bool and ragged & set(values.dims)
        }
        union = {dim: list(labels[dim]) for dim in dataset.dims}
        aligned.append(dataset.assign(floats).reindex(union, fill_value=blanks))
    return aligned


def by_run(combined: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Split a combined Dataset into each run's name and part, with its stamp as attributes again.

    The name is the last part of its model's, with the run's beside it if two would be the same.
    """
    parts = []
    for index in range(combined.sizes["run"]):
        part = combined.isel(run=index)
        scalars = {key: part[key].item() for key in part.coords if not part[key].dims}
        parts.append(part.assign_attrs(scalars))
    models = [str(part.attrs["model"]).rstrip("/").rpartition("/")[2] for part in parts]
    for model, part in zip(models, parts, strict=True):
        name = model if models.count(model) == 1 else f"{model} ({part.attrs['run']})"
        yield name, part


def estimates(dataset: xr.Dataset) -> xr.Dataset | None:
    """`effect_mean` and its interval, by contrast, for the cross and random patches. None if there are none.

    For surprisal these are the garden-path costs at the disambiguating word, with each construction as a contrast.
    """
    if "cost_mean" in dataset.data_vars:
        names = {name.replace("effect", "cost"): name for name in EFFECT}
        costs = dataset[[*names]].sel(offset=0, drop=True).rename(names | {"construction": "contrast"})
        return costs.expand_dims(estimate=["cost"])
    if "effect_mean" not in dataset.data_vars:
        return None
    found = dataset[EFFECT].sel(estimate=dataset["estimate"].isin(["cross", "random", "cost"]))
    return _along_contrast(found) if {"test", "dose"} & set(found.dims) else found


def _along_contrast(effects: xr.Dataset) -> xr.Dataset:
    """Make each test and dose of each contrast a contrast of its own, as in "overall, early, dose 2"."""
    dims = [dim for dim in ("contrast", "test", "dose") if dim in effects.dims]
    effects = effects.drop_vars([name for name in effects.coords if "test" in effects[name].dims and name != "test"])
    stacked = effects.stack(cell=dims).dropna("cell", how="all")
    names = [
        ", ".join(f"dose {label:g}" if dim == "dose" else label for dim, label in zip(dims, cell, strict=True))
        for cell in stacked["cell"].values
    ]
    return stacked.drop_vars(["cell", *dims]).rename(cell="contrast").assign_coords(contrast=names)
