"""How surprisal.nc holds its words and pairs: in lists, which grow with the input, and in grids if those are small."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pydantic import BaseModel

AMBIGUITY = ["ambiguous", "unambiguous"]
OFFSETS = [0, 1, 2]
WORD_VALUES = ("surprisal", "corrected_surprisal", "entropy", "next_entropy", "tokens")
_PAIR = ("pair", "ambiguity")
_CORRECTED = "the same, corrected for where words end"
# Each variable's dimensions, long name and units.
_VARIABLES = {
    "row_text": ("row", "the word's text, from 0", "1"),
    "row_position": ("row", "the word's place in its text, from 0", "1"),
    "row_word": ("row", "the word, with its punctuation", "1"),
    "row_columns": (("row", "row_column"), "the input's own columns", "1"),
    "text_columns": (("text", "text_column"), "the input's own columns", "1"),
    "surprisal": ("row", "surprisal, summed over the word's tokens", "nats"),
    "corrected_surprisal": ("row", _CORRECTED, "nats"),
    "entropy": ("row", "entropy of the next token, before the word", "nats"),
    "next_entropy": ("row", "entropy of the next token, after the word", "nats"),
    "tokens": ("row", "the word's number of tokens", "1"),
    "window": ((), "the most tokens in one forward, with any BOS", "1"),
    "stride": ((), "tokens from one window's start to the next one's", "1"),
    "windowed_texts": ((), "texts that are longer than the window", "1"),
    "cut_texts": ((), "texts whose parts were tokenized apart, since a token would have spanned two", "1"),
    "revision": ((), "hub commit, or hash of the model's folder", "1"),
    "pair_construction": ("pair", "the pair's construction", "1"),
    "pair_item": ("pair", "the pair's item", "1"),
    "pair_text": (_PAIR, "the text's number", "1"),
    "pair_position": (_PAIR, "the disambiguating word, from 0", "1"),
    "pair_word": (_PAIR, "what is compared: the word, with its punctuation if that is the same in both", "1"),
    "pair_surprisal": (_PAIR, "surprisal of the disambiguating word", "nats"),
    "pair_corrected_surprisal": (_PAIR, _CORRECTED, "nats"),
    "judged_paradigm": ("judged", "the minimal pair's paradigm", "1"),
    "judged_text": (("judged", "version"), "the numbers of the good text and the bad one", "1"),
    "judged_surprisal": (("judged", "version"), "with no BOS: after the first token, or NaN if those differ", "nats"),
    "formula": ("prediction", "the suite's prediction, over surprisal in bits", "1"),
}
_BY_MODEL = ["window", "stride", "windowed_texts", "cut_texts", "revision", "prediction_holds", "judged_rightly"]
_PAIR_GRIDS = ("present", "sentence", "word", "word_surprisal", "critical_position", "critical_surprisal", "cost")


class Contents(BaseModel):
    """What a surprisal result holds, and how it was scored. The defaults serve older files, and users' selections."""

    has_words: bool  # along `row`
    has_pairs: bool  # of garden paths, along `pair`
    has_judged: bool  # a good and a bad sentence, along `judged`
    has_models: bool  # along `model`
    model: str = ""  # its name, if there is only one
    metric: str = "sum"  # of a suite's regions
    blocks: int = 0  # of the model, in a result of patches

    @classmethod
    def of(cls, dataset: xr.Dataset) -> Contents:
        return cls(
            has_words="row" in dataset.dims,
            has_pairs="pair" in dataset.dims,
            has_judged="judged" in dataset.dims,
            has_models="model" in dataset.dims,
            **dataset.attrs,
        )


def variables(**given: Any) -> xr.Dataset:
    """Make a Dataset of these values, each with the dimensions and attributes that its name has in the file."""
    found = {}
    for name, values in given.items():
        dims, long_name, units = _VARIABLES[name]
        first = np.ravel(np.array(values[:1] if dims else values, object))[0]
        dtype = object if isinstance(first, str) else None
        found[name] = dims, np.array(values, dtype), {"long_name": long_name, "units": units}
    return xr.Dataset(found)


def of_words(texts: Sequence[Sequence[str]], columns: Sequence[Mapping[str, Sequence[str]]]) -> xr.Dataset:
    """Lay the texts' words along `row`. `columns` has two tables of the input's own columns: by text, and by word."""
    found = variables(
        row_text=np.repeat(np.arange(len(texts)), [*map(len, texts)]),
        row_position=np.concatenate([np.arange(len(words)) for words in texts]),
        row_word=[word for words in texts for word in words],
    )
    for dim, table in zip(("text", "row"), columns, strict=True):
        if table:
            values = variables(**{f"{dim}_columns": np.array([*table.values()], object).T})
            found = found.assign(values.assign_coords({f"{dim}_column": [*table]}))
    return found


def of_pairs(labels: Sequence[tuple[str, Any]], **values: Any) -> xr.Dataset:
    """Lay variables along `pair`. `labels` has each pair's construction and item."""
    constructions, items = zip(*labels, strict=True)
    coords = {"construction": [*dict.fromkeys(constructions)], "item": [*dict.fromkeys(items)], "ambiguity": AMBIGUITY}
    return variables(pair_construction=constructions, pair_item=items, **values).assign_coords(coords)


def along_model(dataset: xr.Dataset, model: str) -> xr.Dataset:
    """Give a `model` dimension to each variable that depends on the model: every float, and a few others."""
    # With no BOS, each tokenizer has its own pairs that cannot be compared.
    by_model = [*_BY_MODEL, "paradigm_items"] if "judged_surprisal" in dataset else _BY_MODEL
    names = [name for name, values in dataset.data_vars.items() if values.dtype.kind == "f" or name in by_model]
    return dataset.assign({name: dataset[name].expand_dims(model=[model]) for name in names})


def each_model(dataset: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Yield each model's name and scores, whether or not there is a `model` dimension."""
    contents = Contents.of(dataset)
    if not contents.has_models:
        yield contents.model, dataset
        return
    for name in dataset["model"].values.tolist():
        yield name, dataset.sel(model=name, drop=True)


def critical_rows(dataset: xr.Dataset) -> xr.DataArray:
    """Each pair's disambiguating words, along `row`."""
    return dataset["pair_position"] + np.searchsorted(dataset["row_text"], dataset["pair_text"])


def padded(dataset: xr.Dataset, name: str, texts: xr.DataArray, dim: str) -> xr.DataArray:
    """Spread a variable along `row` over these texts, word by word along `dim`. Short texts end in NaN or ""."""
    counts = np.bincount(dataset["row_text"])
    first_rows = np.cumsum(counts) - counts
    first = texts.copy(data=first_rows[texts.values])
    length = texts.copy(data=counts[texts.values])
    places = xr.DataArray(np.arange(length.values.max()), dims=dim)
    values = dataset[name].isel(row=(first + places).clip(max=dataset.sizes["row"] - 1))
    return values.where(places < length, np.nan if values.dtype.kind == "f" else "").transpose(..., dim)


def by_pair(dataset: xr.Dataset) -> dict[str, tuple[xr.DataArray, Any]]:
    """Give, for each grid, its values along `pair` and what it holds where there is no pair."""
    words = padded(dataset, "row_word", dataset["pair_text"], "position")
    sentences = []
    for pair in words.values:
        sentences.append([" ".join(filter(None, sentence)) for sentence in pair])
    present = xr.ones_like(dataset["pair_construction"], bool).assign_attrs(long_name="the items file has this pair")
    sentence = dataset["pair_word"].copy(data=np.array(sentences, object)).assign_attrs(long_name="the sentence")
    return {
        "present": (present, False),
        "sentence": (sentence, ""),
        "word": (words, ""),
        "word_surprisal": (padded(dataset, "surprisal", dataset["pair_text"], "position"), np.nan),
        "critical_position": (dataset["pair_position"], -1),
        "critical_surprisal": (dataset["pair_surprisal"], np.nan),
        "cost": (dataset["pair_cost"], np.nan),
    }


def stores_grids(dataset: xr.Dataset) -> bool:
    """Whether the file holds the grids. Mostly empty ones, as when each construction has its own items, stay out."""
    if not Contents.of(dataset).has_pairs:
        return False
    cells = dataset.sizes["construction"] * dataset.sizes["item"]
    return cells <= max(1_000, 8 * dataset.sizes["pair"])


def with_grid(dataset: xr.Dataset) -> xr.Dataset:
    """Add the grids that the file is to hold."""
    if "suite_text" in dataset:
        names = {"suite_word": "row_word", "suite_word_surprisal": "surprisal"}
        dataset = dataset.assign(
            {new: padded(dataset, old, dataset["suite_text"], "suite_position") for new, old in names.items()}
        )
    return dataset.assign(grids(dataset)) if stores_grids(dataset) else dataset


def without_grid(dataset: xr.Dataset) -> xr.Dataset:
    return dataset.drop_vars(_PAIR_GRIDS, errors="ignore")


def lacks_grids(dataset: xr.Dataset) -> bool:
    """Whether a result has garden-path pairs, and only as lists."""
    return "pair_cost" in dataset and "present" not in dataset


def grids(dataset: xr.Dataset) -> xr.Dataset:
    """Lay one model's pairs out over construction and item."""
    dims = ("construction", "item")
    places = tuple(dataset.indexes[dim].get_indexer(dataset[f"pair_{dim}"].values) for dim in dims)
    found = xr.Dataset(coords={dim: dataset[dim] for dim in dims})
    for name, (values, fill) in by_pair(dataset).items():
        values = values.transpose("pair", ...)
        grid = np.full((found.sizes["construction"], found.sizes["item"], *values.shape[1:]), fill, values.dtype)
        grid[places] = values.values
        found[name] = (*dims, *values.dims[1:]), grid, values.attrs
    return found.assign_coords(position=range(found.sizes["position"]))
