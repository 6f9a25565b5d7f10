"""The word table, and the other tables that `export` writes for surprisal."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from .. import stamps
from ..cells import ResultError
from ..columns import free_names
from ..wording.parts import frame
from . import layout
from .upgrade import whole

MAX_REPEATED = 1_000  # characters: a passage beside each of its words would grow as its square
_NUMBER = r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?)?"  # not 007, which is a label


def word_table(surprisal: xr.Dataset, *, bits: bool = False) -> pd.DataFrame:
    """A row for each model and word, in the input's order, with the input's own columns.

    One of those whose name the table uses gets `column_` before it.
    """
    if not isinstance(surprisal, xr.Dataset) or "row" not in (dataset := whole(surprisal)).dims:
        raise ResultError('word_table takes a surprisal result, as in word_table(run["surprisal"]).')
    text, word = dataset["row_text"].values, pd.Series(dataset["row_word"].values)
    labels = {"text": text, "position": dataset["row_position"].values, "word": word}
    own = {}
    for dim, rows in (("text", text), ("row", slice(None))):
        for name in dataset[f"{dim}_column"].values.tolist() if f"{dim}_columns" in dataset else ():
            values = pd.Series(dataset[f"{dim}_columns"].sel({f"{dim}_column": name}).values)
            if values.str.len().max() > MAX_REPEATED:
                continue
            is_numeric = name != "word" and _are_numbers(values)
            own[name] = (pd.to_numeric(values) if is_numeric else values).to_numpy()[rows]
    tables = []
    for model, scores in layout.each_model(dataset):
        values = {name: scores[name].values / (np.log(2) if bits else 1) for name in layout.WORD_VALUES}
        values["tokens"] = (
            pd.array(scores["tokens"].values, "Int64")
            if scores["tokens"].isnull().any()
            else scores["tokens"].values.astype(int)
        )
        columns = {"model": model, **labels, **values, "length": word.str.len(), "units": "bits" if bits else "nats"}
        users = {name: column for name, column in own.items() if name != "word" or (word != column).any()}
        columns |= zip(free_names(users, {*columns, *stamps.SHOWN}), users.values(), strict=True)
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _are_numbers(values: pd.Series) -> bool:
    """As opposed to labels such as 1.1 and 1.10, which would be one number, or 1.10 beside 1.2."""
    distinct = values.drop_duplicates()
    if not (distinct.any() and distinct.str.fullmatch(_NUMBER).all()):
        return False
    decimals = distinct.str.extract(r"\.(\d+)$")[0].dropna()
    is_padded_unevenly = decimals.str.len().nunique() > 1 and decimals.str.fullmatch(r"\d+0").any()
    return not is_padded_unevenly and pd.to_numeric(distinct).is_unique


def of_pairs(dataset: xr.Dataset, values: xr.Dataset) -> pd.DataFrame:
    """Variables along `pair`, with its construction and item in its place."""
    dims = sorted(map(str, values.dims), key=["model", "pair", "ambiguity", "offset", "position"].index)
    table = frame(values, *dims)
    place, pairs = dims.index("pair"), table.pop("pair")
    for name in ("item", "construction"):
        table.insert(place, name, dataset[f"pair_{name}"].values[pairs])
    return table


def tables(dataset: xr.Dataset, bits: bool) -> dict[str, pd.DataFrame]:
    found = {"words": word_table(dataset, bits=bits)}
    if "pair" in dataset.dims:
        beside = {"critical_surprisal": "pair_corrected_surprisal", "cost": "pair_corrected_cost"}
        for name, (values, _) in layout.by_pair(dataset).items():
            if values.dtype.kind == "f":
                more = {f"corrected_{name}": dataset[beside[name]]} if name in beside else {}
                found[name] = of_pairs(dataset, xr.Dataset({name: values, **more})).dropna(subset=name)
    return found
