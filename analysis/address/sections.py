"""ADDRESS-BUILD-1's result in words and tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import xarray as xr

from ..wording.parts import (
    Heading,
    Methods,
    Notice,
    Part,
    Plot,
    Table,
    frame,
    methods_opening,
    numerical_checks,
    shipped_materials,
)
from .summary import PROMPT, REPLICATES, Contents

LIMITS = (
    "A splice at the last position leaves the recipient's earlier tokens for attention to read again, so a late "
    "entity effect is late in that position only. In the endpoint band the state carries the answer, and nothing "
    "there is evidence about addresses. Norm-only transfer equals identity, since the reader normalises. With fewer "
    "prompts than dimensions Procrustes nearly refits the reader, so judge it against the noise-target control. The "
    "verdicts' thresholds are the study file's: the record gives none."
)


def address(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """Yield the result's parts. `full` adds the figures, long tables and methods that only the report has."""
    yield from _native(dataset, full)
    depths = dataset.sel(layer=dataset["source"].values)
    band = dataset["layer"].values[dataset["endpoint_band"].values]
    if len(band):
        yield (
            f"The endpoint band starts at layer {band[0]}, and is marked *: nothing in it is evidence about addresses."
        )
    else:
        yield "T4's donor-answer rate never reaches its threshold, so there is no endpoint band."
    yield _depth_table(depths, band)
    for arm, donor in (("T2", "another entity"), ("T3", "another relation")):
        readings = dataset["transport"].sel(arm=arm).to_series().to_dict()
        runs = [f"{reading} at {_span([*at])}" for reading, at in itertools.groupby(readings, readings.get)]
        yield f"{arm}, a donor with {donor}: {'; '.join(runs)}."
    yield from _reader_notices(dataset)
    verdicts = frame(dataset[["verdict", "verdict_basis"]], "component", "condition")
    yield Table("verdicts", "The gate conditions", verdicts)
    yield Table("outcomes", "The record's outcomes", frame(dataset["outcome"], "component"))
    unrelated = depths["retention"].sel(arm="T4")[0].item()
    if dataset["outcome"].str.startswith("already").any() and unrelated > dataset.attrs["verdict_t4_retention"]:
        yield Notice(
            f"At the earliest depth an unrelated donor is also harmless (T4 retention {unrelated:.2f}), so "
            "“already neutral” may mean only that the last position does not matter yet."
        )
    if full:
        yield from _details(dataset)
    yield numerical_checks(dataset, **{"splice floor (logits)": (dataset["splice_floor"].max().item(), 0)})
    if full:
        yield Methods("Methods", _methods(dataset), [methods_opening(dataset)])
        yield Methods("Limits of the protocol", " ".join([LIMITS, *shipped_materials(dataset, "facts", "wordings")]))


def _depth_table(depths: xr.Dataset, band: np.ndarray) -> Table:
    """Tabulate each measure at the record's depths. Those in the endpoint `band` are starred."""
    rows = {f"{arm} retention": depths["retention"].sel(arm=arm) for arm in depths["arm"].values}
    rows |= {f"{arm} donor answer": depths["donor_answer_rate"].sel(arm=arm) for arm in ("T2", "T3", "T4")}
    rows |= {f"{name} (nats)": depths["gap"].sel(measure=name) for name in depths["measure"].values}
    rows |= {f"{name} reader": depths["reader_accuracy"].sel(component=name) for name in depths["component"].values}
    if Contents.of(depths).has_splice:
        for name in depths["splice_arm"].values:
            rows[f"{name} donor answer"] = depths["splice_donor_answer_rate"].sel(splice_arm=name)
    table = xr.Dataset({name: row.reset_coords(drop=True) for name, row in rows.items()}).to_dataframe().T
    table.columns = [f"{layer}*" if layer in band else f"{layer}" for layer in table.columns]
    caption = f"At the record's depths (the block whose input is replaced), over {depths.sizes['recipient']} recipients"
    return Table("depths", caption, table.rename_axis("measure").reset_index(), digits=2)


def _span(layers: list[int]) -> str:
    return f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]}–{layers[-1]}"


def _native(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """Say how many unpatched prompts were answered rightly, and which were left out."""
    kept = dataset["kept"]
    each = ", ".join(f"{name} {share:.0%}" for name, share in kept.mean(["entity", "wording"]).to_series().items())
    yield (
        f"Native accuracy: {kept.sum().item()} of {kept.size} prompts were answered rightly in one token ({each}). "
        "The report lists each one that was dropped."
    )
    if full and not kept.all():
        rows = frame(dataset[["prompt", "answer", "native_answer", "answer_length", "kept"]], *PROMPT).query("~kept")
        rows["reason"] = np.where(rows["answer_length"] > 1, "the answer is not one token", "wrong answer")
        yield Table("dropped", "Prompts dropped", rows[["prompt", "answer", "native_answer", "reason"]], folded=True)
    if Contents.of(dataset).has_splice:
        left = [text for text in dataset["recipient"].values if text not in dataset["splice_recipient"].values]
        if left:
            names = "; ".join(text.splitlines()[-1] for text in left)  # without any worked example
            yield Notice(f"Left out of the entity splice, for want of an entity of as many tokens: {names}")


def _reader_notices(dataset: xr.Dataset) -> Iterator[Part]:
    """Warn of each reader that was refused, leaves out classes, or fails the same-layer gate."""
    for name in dataset["component"].values:
        reader = dataset.sel(component=name)
        unread = (reader["kept"] & reader["reader_correct"].isel(layer=0).isnull()).any("wording").to_series()
        if reader["reader_accuracy"].isnull().all():
            yield Notice(f"The {name} reader was refused: its classes have too few training examples. Add wordings.")
            continue
        if unread.any():
            rare = ", ".join("/".join(binding) for binding in unread.index[unread])
            yield Notice(f"The {name} reader leaves out classes with too few training examples: {rare}.")
        if not reader["reader_counts"]:
            yield Notice(f"The {name} reader fails the same-layer gate, so its transfer is not reported.")


def _details(dataset: xr.Dataset) -> Iterator[Part]:
    """Yield the figures and the tables at every layer."""

    def with_ends(*names: str) -> xr.Dataset:
        return dataset[[name + end for name in names for end in ("", "_low", "_high")]]

    yield Heading("By depth")
    yield Plot("depth_curves", "Bands are 95% intervals over entities. The endpoint band is grey.", dataset)
    arms = with_ends("retention", "donor_answer_rate").assign(dataset[["median_kl", "median_margin"]])
    yield Table("arms", "Each arm at every layer", frame(arms, "arm", "layer"), folded=True)
    yield Table("gaps", "G and its parts (nats)", frame(with_ends("gap"), "measure", "layer"), folded=True)
    readers = frame(with_ends("reader_accuracy"), "component", "layer")
    yield Table("readers", "Each reader at every layer", readers, folded=True)
    if dataset["reader_counts"].any():
        yield Heading("Cross-layer transfer")
        yield Plot("transfer_maps", "A later layer's reader on an earlier layer's transformed states.", dataset)
        cells = frame(with_ends("transfer_accuracy"), "component", "source", "target", "transform")
        yield Table("transfer", "Every cell", cells.query("source < target").dropna(), folded=True)


def _methods(dataset: xr.Dataset) -> str:
    attrs, sizes = dataset.attrs, dataset.sizes
    return (
        f"Of {sizes['entity']} entities × {sizes['relation']} relations × {sizes['wording']} wordings "
        f"we kept the prompts answered rightly in one token. In {sizes['recipient']} seeded recipients we replaced the "
        "input of each block, at the last position, by that of four donors in one other wording: the same binding "
        "(T1), another entity (T2), another relation (T3), and both (T4). A prompt's own state left its logits "
        "bit-identical. G is the mean of T2's and T3's median KL(unpatched ‖ patched), less T1's. Readers were ridge "
        f"classifiers (λ = {attrs['reader_ridge']:g}) on up to {attrs['reader_components']} principal components of "
        f"unit-length states, scored by balanced accuracy on held-out wordings in {attrs['reader_folds']} folds. "
        f"Intervals are 95% percentile intervals from {REPLICATES:,} resamples of the entities."
    )
