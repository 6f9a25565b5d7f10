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
# An empty cell, or a number with up to 15 digits before any decimals and exponent. Not 007, which is a label.
_NUMBER = r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?)?"


def word_table(surprisal: xr.Dataset, *, bits: bool = False) -> pd.DataFrame:
    """A row for each model and word, in the input's order, with the input's own columns.

    One of those whose name the table uses gets `column_` before it.
    """
    dataset = whole(surprisal) if isinstance(surprisal, xr.Dataset) else xr.Dataset()
    if not layout.Contents.of(dataset).has_words:
        raise ResultError('word_table takes a surprisal result, as in word_table(run["surprisal"]).')
    word = pd.Series(dataset["row_word"].values)
    labels = {"text": dataset["row_text"].values, "position": dataset["row_position"].values, "word": word}
    inputs = _input_columns(dataset)
    if "word" in inputs and not (word != inputs["word"]).any():
        del inputs["word"]  # the table has it already
    tables = []
    for model, scores in layout.each_model(dataset):
        values = {name: scores[name].values / (np.log(2) if bits else 1) for name in layout.WORD_VALUES}
        tokens = scores["tokens"]
        values["tokens"] = pd.array(tokens.values, "Int64") if tokens.isnull().any() else tokens.values.astype(int)
        columns = {"model": model, **labels, **values, "length": word.str.len(), "units": "bits" if bits else "nats"}
        names = free_names(inputs, {*columns, *stamps.SHOWN})
        columns |= zip(names, inputs.values(), strict=True)
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _input_columns(dataset: xr.Dataset) -> dict[str, np.ndarray]:
    """Give the input's own columns with a value for each word, as numbers where they are. Long texts are left out."""
    columns = {}
    for dim, rows in (("text", dataset["row_text"].values), ("row", slice(None))):
        if f"{dim}_columns" not in dataset:
            continue
        for name in dataset[f"{dim}_column"].values.tolist():
            values = pd.Series(dataset[f"{dim}_columns"].sel({f"{dim}_column": name}).values)
            if values.str.len().max() > MAX_REPEATED:
                continue
            if name != "word" and _are_numbers(values):
                values = pd.to_numeric(values)
            columns[name] = values.to_numpy()[rows]
    return columns


def _are_numbers(values: pd.Series) -> bool:
    """Whether texts are numbers, and not labels such as 1.1 and 1.10, which would be one number, or 1.10 beside 1.2."""
    distinct = values.drop_duplicates()
    if not (distinct.any() and distinct.str.fullmatch(_NUMBER).all()):
        return False
    decimals = distinct.str.extract(r"\.(\d+)$")[0].dropna()
    is_padded_unevenly = decimals.str.len().nunique() > 1 and decimals.str.fullmatch(r"\d+0").any()
    return not is_padded_unevenly and pd.to_numeric(distinct).is_unique


def of_pairs(dataset: xr.Dataset, values: xr.Dataset) -> pd.DataFrame:
    """Tabulate variables that lie along `pair`, with each pair's construction and item in place of its number."""
    dims = sorted(map(str, values.dims), key=["model", "pair", "ambiguity", "offset", "position"].index)
    table = frame(values, *dims)
    place = dims.index("pair")
    pairs = table.pop("pair")
    for name in ("item", "construction"):
        table.insert(place, name, dataset[f"pair_{name}"].values[pairs])
    return table


def tables(dataset: xr.Dataset, bits: bool) -> dict[str, pd.DataFrame]:
    """Give the tables to export, by name: the words and, for pairs, each of their scores."""
    found = {"words": word_table(dataset, bits=bits)}
    if layout.Contents.of(dataset).has_pairs:
        beside = {"critical_surprisal": "pair_corrected_surprisal", "cost": "pair_corrected_cost"}
        for name, (values, _) in layout.by_pair(dataset).items():
            if values.dtype.kind == "f":
                more = {f"corrected_{name}": dataset[beside[name]]} if name in beside else {}
                found[name] = of_pairs(dataset, xr.Dataset({name: values, **more})).dropna(subset=name)
    return found
