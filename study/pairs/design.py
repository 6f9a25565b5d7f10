"""A study of minimal pairs with its table: everything that is frozen but the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import Field

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import outcomes
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.gate import GATE_FRACTION
from patchstudy.analysis.stats.intervals import STUDENTISED

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.settings import IN_ANY_CASE, Confirmable, Section
from ..inputs.subspace import Flags, Subspace, overridden
from ..inputs.text import Rule
from ..measure.sites import NamedSite, in_order
from .table.marks import END
from .table.rows import COLUMNS, MAX_CONSTRUCTIONS, Pair, read_pairs
from .table.units import contrast_key, prompts_key, sides_of, units_of

SHIPPED = Path(__file__).parent
BUILT_IN = {name: SHIPPED / name for name in ("agreement", "ioi")}
TABLE = "pairs.csv"
ESTIMATES = ("cross", "cross_minus_random")  # that a hypothesis can be about


class Gate(Section):
    fraction: float = Field(default=GATE_FRACTION, gt=0, le=1)


class Seeds(Section):
    split: str = "pairs:"
    random: str = "pairs"
    bootstrap: int = Field(default=0, ge=0, lt=2**31)
    replicates: int = Field(default=10_000, ge=1_000, le=100_000)


class Study(Confirmable):
    """The shipped study.toml explains each key."""

    name: str = Field(default="Minimal pairs", min_length=1, max_length=100)
    time_limit_minutes: float = Field(default=1440, gt=0, le=10_000)
    precision: Annotated[Literal["float32", "bfloat16"] | None, IN_ANY_CASE] = None
    sites: list[str] = Field(default_factory=list)
    subspace: Subspace | None = None
    gate: Gate = Gate()
    contrasts: dict[str, dict[str, float]] = Field(default_factory=dict, max_length=MAX_CONSTRUCTIONS)
    seeds: Seeds = Seeds()

    def problems(self) -> list[str]:
        """What is wrong with the contrasts and the sites, whatever the table holds."""
        problems = [
            f"contrasts.{name} has only zero weights: delete it"
            for name, weights in self.contrasts.items()
            if not any(weights.values())
        ]
        try:
            in_order(self.sites)
        except Refusal as refusal:
            problems.append(f"sites: {refusal}")
        return problems


@dataclass(frozen=True)
class Design:
    study: Study
    table: tuple[Pair, ...]
    pairs: list[Pair]  # those of the chosen constructions
    sides: dict[str, str]  # by family, for the whole table, so that no choice of constructions moves one
    sites: list[NamedSite]  # the study file's, or those given since
    subspace: Subspace | None  # likewise
    chat: bool
    text_rule: Rule
    format_version: int  # of its run, which keeps the weights, the units and the intervals of that format

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        """Read the study file and the table, refuse what they do not agree on, and split the families."""
        rule = Rule.of(files[TABLE], choices)
        study = Study.parse(files["study.toml"])
        table = read_pairs(files[TABLE], rule)
        constructions = list(dict.fromkeys(pair.construction for pair in table))
        refuse_any(f"{files['study.toml'].path} cannot be used:", _contrast_problems(study, constructions))
        chosen = {name.casefold() for name in choices.get("construction", constructions)}
        if unknown := chosen - {name.casefold() for name in constructions}:
            raise Refusal(
                f"{files[TABLE].path} has no construction {', '.join(sorted(unknown))}. "
                f"Choose from: {', '.join(constructions)}."
            )
        design = cls(
            study=study,
            table=table,
            pairs=[pair for pair in table if pair.construction.casefold() in chosen],
            sides={},
            sites=in_order(study.sites),
            subspace=study.subspace,
            chat=choices.get("chat", False),
            text_rule=rule,
            format_version=files[TABLE].format_version,
        )
        problems = study.hypothesis_problems(design.weights()["contrast"].values.tolist(), ESTIMATES)
        refuse_any(f"{files['study.toml'].path} cannot be used with these pairs:", problems)
        return design.keep_sides({}).with_subspace({})

    def keep_sides(self, kept: dict[str, str]) -> Design:
        """The design, with each family put on a side of the split.

        The table's `split` column decides first. Then does `kept`, which has the sides in the run that this one
        amends. The seed divides the rest.
        """
        given = {pair.family: pair.split for pair in self.table if pair.split}
        fixed = kept | {family.casefold(): side for family, side in given.items()}
        divided = {family: unit for family, unit in self.units.items() if given.get(family) != "train"}
        return replace(self, sides=given | sides_of(divided, self.study.seeds.split, fixed))

    @cached_property
    def units(self) -> dict[str, str]:
        """Each family's unit, which is what the split divides and the intervals count.

        Families that share a pair are one unit. A training family is always a unit by itself.
        """
        alone = {pair.family: pair.family for pair in self.table}
        if self.format_version < 3:
            return alone
        training = {pair.family for pair in self.table if pair.split == "train"}
        return alone | units_of([pair for pair in self.table if pair.family not in training])

    @cached_property
    def outcome(self) -> outcomes.Outcome:
        """What a patch's effect is measured in. The table's columns say which."""
        columns = set(COLUMNS)
        for pair in self.table:
            columns.update(pair.others)
        return outcomes.for_table(columns)

    def count(self, pairs: Sequence[Pair]) -> int:
        """How many units these pairs are in."""
        return len({self.units[pair.family] for pair in pairs})

    def at_sites(self, sites: Sequence[str]) -> Design:
        """The design, with these sites in place of its present ones."""
        return replace(self, sites=in_order(sites))

    def with_subspace(self, flags: Flags) -> Design:
        """The design, with its subspace as a command's flags change it."""
        subspace = overridden(self.subspace, flags)
        return replace(self, subspace=subspace.with_fit_on_resolved(self.constructions) if subspace else None)

    def families(self, pairs: Sequence[Pair]) -> dict[str, list[str]]:
        """These pairs' families, each with the keys by which another run knows it, from all its constructions."""
        return {pair.family: self._keys[pair.family] for pair in pairs}

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {pair.family: [] for pair in self.table}
        for pair in self.table:
            if not pair.fault:
                keys[pair.family] += [prompts_key(pair), contrast_key(pair)]
        return keys

    def side(self, name: str) -> list[Pair]:
        """The pairs on one side of the split: train, development or confirmation."""
        return [pair for pair in self.pairs if self.sides[pair.family] == name]

    @property
    def materials(self) -> dict[str, Any]:
        return {"pairs": self._content}

    @cached_property
    def _content(self) -> list[Any]:
        return [_content(pair) for pair in self.table]

    @property
    def shipped(self) -> str | None:
        """If the table is one that comes with patchstudy, the name of its folder."""
        for folder in (SHIPPED, *BUILT_IN.values()):
            if _shipped_content(folder) == self._content:
                return folder.name
        return None

    @property
    def constructions(self) -> list[str]:
        return list(dict.fromkeys(pair.construction for pair in self.pairs))

    def weights(self) -> xr.DataArray:
        """Each contrast's weight on each construction (`stratum`).

        The contrasts are `overall`, each construction, and the study file's. One that needs a construction which was
        not chosen is left out.
        """
        strata = self.constructions
        written: dict[str, dict[str, float]] = {name: {name: 1.0} for name in strata} | self.study.contrasts
        rows = {OVERALL: np.full(len(strata), np.nan)}
        for contrast, weights in written.items():
            if any(weight and name not in strata for name, weight in weights.items()):
                continue
            row = np.array([weights.get(stratum, 0) for stratum in strata], float)
            if self.format_version < 3:  # those runs scale the weights' sizes to sum to 1
                row = row / abs(row).sum()
            rows[contrast] = row
        array = xr.DataArray(list(rows.values()), {"contrast": list(rows), "stratum": strata})
        return labelled(array, "weight of each construction; NaN where every pair of a family counts alike")

    def needed_by(self, contrast: str) -> set[str]:
        """The constructions that a contrast weights. One that the study file does not define needs its own name."""
        weights = self.study.contrasts.get(contrast, {contrast: 1})
        return {name for name, weight in weights.items() if weight}

    def families_with(self, contrast: str) -> int:
        """How many confirmation units have every construction that a contrast needs."""
        held: dict[str, set[str]] = {}
        for pair in self.side("confirmation"):
            held.setdefault(self.units[pair.family], {OVERALL}).add(pair.construction)
        return sum(self.needed_by(contrast) <= constructions for constructions in held.values())

    @property
    def interval_attrs(self) -> dict[str, Any]:
        """A result's attributes that say how its intervals are made."""
        seeds = self.study.seeds
        attrs: dict[str, Any] = {"bootstrap_seed": seeds.bootstrap, "bootstrap_replicates": seeds.replicates}
        if self.format_version >= 3:
            attrs["interval"] = STUDENTISED
        return attrs


def regions_of(pairs: Sequence[Pair]) -> list[str]:
    """The regions that any of these pairs marks, and then `end`."""
    return [*dict.fromkeys(region for pair in pairs for region in pair.regions), END]


def _content(pair: Pair) -> list[Any]:
    """What a pair says, as JSON that is the same however its table was saved."""
    prompts = [[prompt.text, prompt.stops] for prompt in pair.prompts.values()]
    return [pair.family, pair.construction, pair.split, prompts, pair.answers, pair.others, pair.fault]


@cache
def _shipped_content(folder: Path) -> list[Any]:
    """What the pairs of a table that comes with patchstudy say."""
    return [_content(pair) for pair in read_pairs(TextFile.read(folder / TABLE))]


def _contrast_problems(study: Study, constructions: list[str]) -> list[str]:
    """Name the contrasts that take a reserved name, or weight a construction that the table lacks."""
    problems = []
    for name, weights in study.contrasts.items():
        if name in (OVERALL, *constructions):
            problems.append(f"contrasts.{name} is always estimated: give yours another name")
        problems += [
            f"contrasts.{name}.{key} is not a construction of the table, which has: {', '.join(constructions)}"
            for key in weights
            if key not in constructions
        ]
    return problems
