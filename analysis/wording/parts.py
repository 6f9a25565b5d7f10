"""A result as headings, sentences, tables and plots. The terminal, the report and `export` all show these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .. import deviations, stamps
from ..cells import CHECKS, GRAPH_CHECKS
from ..deviations import Code
from ..spec.sites import BLOCK_PATTERNS, EVERYWHERE
from ..stored import patch_of, read_of, sweep_of, tests_of
from .estimates import Estimate, as_frame
from .phrases import listed

ONE_COLUMN, TWO_COLUMNS = 3.25, 6.75  # a figure's width in a paper, in inches


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Notice:
    """What a reader must not miss."""

    text: str


@dataclass(frozen=True)
class Bullets:
    opening: str
    items: Sequence[str]


@dataclass(frozen=True)
class Verbatim:
    text: str


@dataclass(frozen=True)
class Methods:
    """A paragraph for a paper's methods."""

    title: str
    text: str
    opening: Sequence[str] = ()  # sentences that other stages' paragraphs may share, and that a paper says once

    @property
    def whole(self) -> str:
        return " ".join([*self.opening, self.text])


@dataclass(frozen=True)
class Table:
    name: str  # in exported files' names
    caption: str
    frame: pd.DataFrame
    folded: bool = False  # long, so the report shows it on request
    digits: int = 4

    @property
    def header(self) -> list[str]:
        return [str(column) for column in self.frame.columns]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds numbers."""
        return [pd.api.types.is_numeric_dtype(dtype) for dtype in self.frame.dtypes]

    @property
    def rows(self) -> list[list[str]]:
        return [[show(cell, self.digits) for cell in row] for row in self.frame.itertuples(index=False)]


@dataclass(frozen=True)
class Plot:
    name: str  # of its function in `analysis.figures`
    caption: str
    dataset: xr.Dataset
    of: str = ""  # the test or the dose that it shows, if a result has this plot for several
    estimates: Sequence[Estimate] = ()  # if it is the `summary`, what that draws


@dataclass(frozen=True)
class Finding:
    """What a result found, for a reader who stops there."""

    sentences: Sequence[str]
    plot: Plot | None = None
    warnings: Sequence[str] = ()
    # If it has estimates, a first screen gives their table in place of the sentences.
    estimates: Sequence[Estimate] = ()
    caption: str = ""  # of that table
    notes: Sequence[str] = ()  # what must stand below it

    @property
    def table(self) -> Table:
        return Table("summary", self.caption, as_frame(self.estimates))


Part = Heading | Notice | Bullets | Verbatim | Methods | Table | Plot | str


def show(value: Any, digits: int) -> str:
    """Write one cell of a table. A float gets so many decimals, or an exponent if tiny, and a missing one is blank."""
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    number = float(value)
    if np.isnan(number):
        return ""
    if number == 0:
        return "0"
    if abs(number) < 1e-4:
        return f"{number:.1e}"
    return f"{number:z.{digits}f}"


def frame(data: xr.Dataset | xr.DataArray, *dims: str) -> pd.DataFrame:
    """Make a table with one row for each combination of `dims`, in the order that the data has."""
    dataset = data.to_dataset() if isinstance(data, xr.DataArray) else data
    return dataset.reset_coords(drop=True).to_dataframe(dims).reset_index()


def title(result: xr.Dataset) -> str:
    """What a result is, as in "Exploration at subject@2, by zero ablation" or "Map of one MLP's output at end"."""
    opening, tests = result.attrs["title"], tests_of(result)
    if "" not in tests:
        return f"{opening} of the test{'s' if len(tests) > 1 else ''} {listed([f'“{name}”' for name in tests])}"
    if result.attrs["result"] in ("map", "pair_map", "read_map"):
        where = "each token" if sweep_of(result).tokens else listed(result["region"].values.tolist())
        return f"{opening} of {what_is_patched(result)} at {where}{tests[''].how}"
    site = stamps.site(result.attrs)
    if site.count(" + ") > 3:
        site = f"{site.count(' + ') + 1} sites"
    return opening + (f" at {site}" if site else "") + tests[""].how


def stamp(dataset: xr.Dataset) -> list[Part]:
    """What must stand beside a result wherever it is shown: its heading, evidence, deviations and reruns."""
    attrs = dataset.attrs
    parts: list[Part] = [Heading(f"{title(dataset)}: {attrs['protocol']} on {attrs['model']}")]
    if attrs["evidence"] == "exploratory":
        rehearsal = " (a rehearsal)" if stamps.is_rehearsal(attrs) else ""
        parts.append(Notice(f"EXPLORATORY{rehearsal}: not a confirmatory result."))
    else:
        parts.append(f"Evidence: {stamps.evidence(attrs)}.")
    if lines := [deviation.brief for deviation in deviations.of(attrs)]:
        parts.append(Notice("\n- ".join(["Deviations and disclosures:", *lines])))
    if attrs["reruns"] != "none":
        parts.append(Notice(f"Rerun after unfinished attempts: {attrs['reruns']}."))
    if attrs["engine_note"] != "none":
        parts.append(Notice(attrs["engine_note"]))
    return parts


def numerical_checks(dataset: xr.Dataset, **more: tuple[float, float]) -> Table:
    """Tabulate the largest error and the tolerance of each check that a result records.

    Each keyword adds a check, as its error and its tolerance.
    """
    attrs = dataset.attrs
    names = {
        "identity": "identity patch (nats)",
        "causal_prefix": "causal prefix (logits)",
        "engines": "tree against literal engine (nats)",
        "states": "tree against literal states and norms (relative)",
        "graph": "no edges and all edges, against the unpatched prompts (nats)",
        "gradients": "gradients against small real patches (relative)",
    }
    checks = {}
    for check, key in (CHECKS | GRAPH_CHECKS).items():
        tolerance = attrs.get(f"tolerance_{check}")
        checks[names[check]] = attrs.get(key, np.nan), tolerance
        checks[f"{names[check]}, in float64"] = attrs.get(f"{key}_float64", np.nan), tolerance
    for key, name in {"probe_future": "later tokens' effect", "probe_inputs": "our positions and mask"}.items():
        checks[f"at loading: {name} (relative)"] = attrs.get(key, np.nan), attrs.get("tolerance_probe")
    checks |= {name.replace("_", " "): pair for name, pair in more.items()}
    rows = [(name, f"{seen:.2g}", f"{limit:.3g}") for name, (seen, limit) in checks.items() if not np.isnan(seen)]
    caption = f"Numerical checks ({attrs['engine']} engine; {attrs['numerics']})"
    return Table("checks", caption, pd.DataFrame(rows, columns=["check", "largest error", "tolerance"]))


def methods_opening(dataset: xr.Dataset) -> str:
    """The sentence that opens every methods paragraph: the study, the model, the software and the engine."""
    attrs = dataset.attrs
    return (
        f"We ran “{attrs['protocol']}” on {attrs['model']} (revision {attrs['revision']}) with "
        f"{attrs['software']}, using the {attrs['engine']} engine ({attrs['numerics']})."
    )


def shipped_materials(dataset: xr.Dataset, *names: str) -> list[str]:
    """A sentence about those of these materials that are patchstudy's own, if any is."""
    replaced = [each.about for each in deviations.of(dataset.attrs) if each.code is Code.OTHER_MATERIALS]
    shipped = [name for name in names if (name,) not in replaced]
    if not shipped:
        return []
    return [f"The shipped {' and '.join(shipped)} are model-written and have not been validated by people."]


def what_is_patched(patch_map: xr.Dataset) -> str:
    """Say what each of a map's patches replaces, as in "one MLP's output"."""
    sweep = sweep_of(patch_map)
    part, window = sweep.component, sweep.window
    if (read := read_of(patch_map)) and read.keys:
        return f"each head's {read.what}"
    of_a_head = {"head": "output", "q": "query", "k": "key", "v": "value", "pattern": "pattern"}
    module = {"attention": "attention", "mlp": "MLP"}.get(part, "block")
    if part in of_a_head:
        output = f"one head's {of_a_head[part]}" + (f" in {window} blocks" if window > 1 else "")
    elif part == BLOCK_PATTERNS:
        output = f"{window} blocks' patterns" if window > 1 else "one block's patterns"
    else:
        output = f"{window} {module}s' outputs" if window > 1 else f"one {module}'s output"
    return f"a subspace of {output}" if patch_of(patch_map).subspace else output


def map_size(patch_map: xr.Dataset) -> int:
    """The number of sites in a map."""
    return math.prod(patch_map.sizes.get(dim, 1) for dim in ("region", "layer", "head"))


def map_methods(patch_map: xr.Dataset, intervals: str, how: str = "in both directions") -> Methods:
    """A map's methods paragraph. `intervals` is the sentence on its intervals, and `how` follows "patched"."""
    regions = patch_map["region"].values.tolist()
    sweep = sweep_of(patch_map)
    if sweep.tokens:
        where = "each token, counted from the prompt's end"
    elif any("." in region or region == EVERYWHERE for region in regions):
        where = f"each of these regions (its last token, but for .first, .all and everywhere): {', '.join(regions)}"
    else:
        where = f"the last token of each of these regions: {', '.join(regions)}"
    patched = f", each patched {how}"
    if sweep.screen:
        patched = (
            ". Each was estimated to first order, as the change in its state times the effect's gradient on the "
            f"unpatched prompt. Only the {patch_map['measured'].sum().item()} with the largest mean estimates were "
            f"patched, {how}"
        )
    return Methods(
        "Methods: the map",
        f"In the development families we patched {what_is_patched(patch_map)} at a time, in every block, at {where}. "
        f"That made {map_size(patch_map)} sites{patched}. {intervals} The analysis is exploratory.",
        [methods_opening(patch_map)],
    )
