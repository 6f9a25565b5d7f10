"""A study of minimal pairs with its table: everything that is frozen but the model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pydantic import Field

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs.effects import GATE_FRACTION, OVERALL
from patchstudy.analysis.runs import sha256

from ..errors import Refusal, refuse_any
from ..inputs import format2
from ..inputs.files import TextFile
from ..inputs.settings import Confirmable, Section
from ..inputs.split import divide
from ..inputs.subspace import Flags, Subspace, overridden
from ..inputs.text import Rule
from ..measure.sites import NamedSite, in_order
from .marks import END
from .table import MAX_CONSTRUCTIONS, Pair, read_pairs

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
    sites: list[str] = Field(default_factory=list)
    subspace: Subspace | None = None
    gate: Gate = Gate()
    contrasts: dict[str, dict[str, float]] = Field(default_factory=dict, max_length=MAX_CONSTRUCTIONS)
    seeds: Seeds = Seeds()

    def problems(self) -> list[str]:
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

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        rule = Rule.of(files[TABLE], choices)
        study, table = Study.parse(files["study.toml"]), read_pairs(files[TABLE], rule)
        constructions = list(dict.fromkeys(pair.construction for pair in table))
        refuse_any(f"{files['study.toml'].path} cannot be used:", _contrast_problems(study, constructions))
        chosen = {name.casefold() for name in choices.get("construction", constructions)}
        if unknown := chosen - {name.casefold() for name in constructions}:
            raise Refusal(
                f"{files[TABLE].path} has no construction {', '.join(sorted(unknown))}. "
                f"Choose from: {', '.join(constructions)}."
            )
        pairs = [pair for pair in table if pair.construction.casefold() in chosen]
        design = cls(study, table, pairs, {}, in_order(study.sites), study.subspace, choices.get("chat", False), rule)
        problems = study.hypothesis_problems(design.weights()["contrast"].values.tolist(), ESTIMATES)
        refuse_any(f"{files['study.toml'].path} cannot be used with these pairs:", problems)
        return design.keep_sides({}).within({})

    def keep_sides(self, kept: dict[str, str]) -> Design:
        """The table's own split comes before an ancestor's."""
        given = {pair.family: pair.split for pair in self.table if pair.split}
        divided = {pair.family for pair in self.table if given.get(pair.family) != "train"}
        fixed = kept | {family.casefold(): side for family, side in given.items()}
        return replace(self, sides=given | divide(divided, self.study.seeds.split, fixed))

    def at_sites(self, sites: Sequence[str]) -> Design:
        return replace(self, sites=in_order(sites))

    def within(self, flags: Flags) -> Design:
        subspace = overridden(self.subspace, flags)
        return replace(self, subspace=subspace and subspace.among(self.constructions))

    def families(self, pairs: Sequence[Pair]) -> dict[str, list[str]]:
        """Those of these pairs, with their content: their pairs of prompts, either way round, in any construction."""
        keys: dict[str, list[str]] = {pair.family: [] for pair in pairs}
        for pair in self.table:
            if pair.family in keys and not pair.fault:
                prompts = json.dumps(sorted(format2.prompt(each.text).casefold() for each in pair.prompts.values()))
                keys[pair.family].append(sha256(prompts.encode())[:16])
        return keys

    def side(self, name: str) -> list[Pair]:
        return [pair for pair in self.pairs if self.sides[pair.family] == name]

    @property
    def materials(self) -> dict[str, Any]:
        return {"pairs": self._content}

    @cached_property
    def _content(self) -> list[Any]:
        return [*map(_content, self.table)]

    @property
    def shipped(self) -> str | None:
        """The name of the folder of patchstudy's whose table this is, if it is one."""
        for folder in (SHIPPED, *BUILT_IN.values()):
            if [*map(_content, read_pairs(TextFile.read(folder / TABLE)))] == self._content:
                return folder.name
        return None

    @property
    def constructions(self) -> list[str]:
        return list(dict.fromkeys(pair.construction for pair in self.pairs))

    def weights(self) -> xr.DataArray:
        """A contrast that needs a construction which was not chosen is left out."""
        strata = self.constructions
        rows: dict[str, dict[str, float]] = {name: {name: 1.0} for name in strata} | self.study.contrasts
        rows = {name: row for name, row in rows.items() if all(key in strata for key in row if row[key])}
        weights = {name: np.array([row.get(stratum, 0) for stratum in strata], float) for name, row in rows.items()}
        scaled = {OVERALL: np.full(len(strata), np.nan)} | {name: own / abs(own).sum() for name, own in weights.items()}
        array = xr.DataArray([*scaled.values()], {"contrast": [*scaled], "stratum": strata})
        return labelled(array, "weight of each construction; NaN where every pair of a family counts alike")

    def families_with(self, contrast: str) -> int:
        """How many confirmation families have every construction that it needs."""
        needed = {key for key, weight in self.study.contrasts.get(contrast, {contrast: 1}).items() if weight}
        held: dict[str, set[str]] = {}
        for pair in self.side("confirmation"):
            held.setdefault(pair.family, {OVERALL}).add(pair.construction)
        return sum(needed <= own for own in held.values())


def regions_of(pairs: Sequence[Pair]) -> list[str]:
    return [*dict.fromkeys(region for pair in pairs for region in pair.regions), END]


def _content(pair: Pair) -> list[Any]:
    prompts = [[each.text, each.stops] for each in pair.prompts.values()]
    return [pair.family, pair.construction, pair.split, prompts, pair.answers, pair.others, pair.fault]


def _contrast_problems(study: Study, constructions: list[str]) -> list[str]:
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
