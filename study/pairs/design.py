"""A study of minimal pairs with its table: everything that is frozen but the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.formats import Rules
from patchstudy.analysis.pairs import tasks, values
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.hypotheses import ESTIMATES
from patchstudy.analysis.pairs.tasks import CONDITIONS, DIRECTIONS, ROLES
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.code import Code
from patchstudy.analysis.spec.hypothesis import BASELINE
from patchstudy.analysis.spec.tests import Circuit, Patch, Read, Test, from_request
from patchstudy.analysis.stats import intervals

from ..errors import Refusal, refuse_any
from ..inputs import keys
from ..inputs.files import TextFile
from ..inputs.flags import Flags, has_a_test, overridden
from ..inputs.text import Rule
from .settings import Plan
from .table.converted import Converted
from .table.marks import END
from .table.published import DERIVED
from .table.rows import Pair, read_pairs
from .table.units import contrast_key, prompt_key, prompts_key, sides_of, units_of

SHIPPED = Path(__file__).parent
BUILT_IN = {name: SHIPPED / name.replace("-", "_") for name in ("agreement", "garden-path", "ioi")}
TABLE = "pairs.csv"


@dataclass(frozen=True)
class Design:
    study: Plan
    table: tuple[Pair, ...]
    pairs: list[Pair]  # those of the chosen constructions
    sides: dict[str, str]  # by family, for the whole table, so that no choice of constructions moves one
    conditions: list[str]  # that have prompts: the base, and any source
    candidates: list[str]  # the names of the answers
    # The study file's, or those given since. A study with no [tests] has one, whose name is empty.
    tests: dict[str, Test]
    planned: dict[str, Test]  # the study file's
    directions: list[str]  # in which it patches
    gated_directions: list[str]  # whose recipients the gate tests
    chat: bool
    bos: bool
    precision: str
    text_rule: Rule
    presumes_gpt2: bool  # as in `Converted`. That is checked before a run is frozen, so a frozen table never does.
    rules: Rules  # of its run's format

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        """Read the study file and the table, refuse what they do not agree on, and split the families."""
        rule = Rule.of(files[TABLE], choices)
        study = Plan.of(files["study.toml"], files)
        read = read_pairs(files[TABLE], rule)
        table = read.pairs
        constructions = list(dict.fromkeys(pair.construction for pair in table))
        refuse_any(f"{files['study.toml'].path} cannot be used:", _contrast_problems(study, constructions))
        chosen = {name.casefold() for name in choices.get("construction", constructions)}
        if unknown := chosen - {name.casefold() for name in constructions}:
            raise Refusal(
                f"{files[TABLE].path} has no construction {', '.join(sorted(unknown))}. "
                f"Choose from: {', '.join(constructions)}."
            )
        pairs = [pair for pair in table if pair.construction.casefold() in chosen]
        kept = list(dict.fromkeys(pair.construction for pair in pairs))
        tests = {name: _with_fit_on_resolved(test, kept) for name, test in study.planned.items()}
        directions = _directions(choices.get("direction") or study.direction, read.conditions)
        design = cls(
            study=study,
            table=table,
            pairs=pairs,
            sides={},
            conditions=read.conditions,
            candidates=read.candidates,
            tests=tests,
            planned=tests,
            directions=directions,
            gated_directions=directions,
            chat=choices.get("chat", False),
            bos=choices.get("bos", True),
            precision=choices.get("precision", FLOAT32),
            text_rule=rule,
            presumes_gpt2=isinstance(file := files[TABLE], Converted) and file.presumes_gpt2,
            rules=files[TABLE].rules,
        )
        if design.chat and not design.bos:
            raise Refusal("A chat template decides for itself whether there is a BOS. Leave out --no-bos or --chat.")
        problems = study.hypothesis_problems(design.weights()["contrast"].values.tolist(), ESTIMATES)
        refuse_any(f"{files['study.toml'].path} cannot be used with these pairs:", problems)
        return design.keep_sides({})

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
        if not self.rules.joins_families:
            return alone
        training = {pair.family for pair in self.table if pair.split == "train"}
        return alone | units_of([pair for pair in self.table if pair.family not in training], self._only_recipient)

    @property
    def task(self) -> tasks.Task:
        return tasks.for_table(self.conditions, self.candidates)

    @cached_property
    def marked(self) -> set[str]:
        """The names of the regions that any pair of the table marks."""
        return {region for pair in self.table for region in pair.regions}

    @property
    def attachments(self) -> list[bytes]:
        """The files that its tests name."""
        return [file.data for test in self.tests.values() for file in test.files]

    @property
    def code(self) -> list[Code]:
        """The user's functions that its tests run."""
        return [file for test in self.tests.values() for file in test.files if isinstance(file, Code)]

    def count(self, pairs: Sequence[Pair]) -> int:
        """How many units these pairs are in."""
        return len({self.units[pair.family] for pair in pairs})

    @property
    def patches(self) -> dict[str, Patch]:
        return {name: test for name, test in self.tests.items() if isinstance(test, Patch)}

    @property
    def reads(self) -> dict[str, Read]:
        return {name: test for name, test in self.tests.items() if isinstance(test, Read)}

    @property
    def only_patch(self) -> Patch:
        """The test of a design that has just one patch, as a map's has."""
        [patch] = self.patches.values()
        return patch

    @property
    def is_about_behaviour(self) -> bool:
        """Whether it has no sites, and needs none, since its hypotheses are all about the unpatched prompts."""
        estimates = {hypothesis.estimate for hypothesis in self.study.hypotheses.values()}
        return estimates == {BASELINE} and not any(test.is_named for test in self.tests.values())

    def takes_means_by_token(self, patch: Patch) -> bool:
        """Whether a span is ablated to a mean at each of its tokens. Older runs pool its tokens."""
        return any(each.edit == edits.MEAN for each in (patch, *patch.given)) and self.rules.takes_means_by_token

    def share_of(self, test: Test) -> edits.Whole:
        """What a test's share is of. In older runs, an ablation's is of what the donor's whole prompt does."""
        if not isinstance(test, Patch) or (test.edit.is_ablation and not self.rules.shares_of_margin):
            return edits.Whole.DONOR
        return test.edit.share_of

    def has_a_share(self, test: Patch) -> bool:
        shape = self.conditions, self.candidates, self.directions
        return values.has_a_whole(test.outcome, self.share_of(test), *shape)

    def with_flags(self, flags: Flags, searched: Sequence[Circuit] = ()) -> Design:
        """The design, as a command's flags change it. Flags that describe a test stand in for any named tests."""
        tests = self.tests
        if has_a_test(flags):
            test = overridden(tests.get("", Patch()), flags, searched)
            tests = {"": _with_fit_on_resolved(test, self.constructions)}
        directions = _directions(flags["direction"], self.conditions) if "direction" in flags else self.directions
        return replace(self, tests=tests, directions=directions)

    def frozen(self) -> Design:
        """As a run keeps it, with only the source of the user's functions."""
        return replace(self, tests={name: test.frozen() for name, test in self.tests.items()})

    def without_tests(self, keeps_subspace: bool = False) -> Design:
        subspace = self.patches.get("", Patch()).fitted_subspace if keeps_subspace else None
        return replace(self, tests={"": Patch(subspace=subspace)})

    @property
    def request(self) -> dict[str, Any]:
        """What it patches, as the history keeps that."""
        if "" in self.tests:
            return self.tests[""].request | self.direction_request
        return {"tests": {name: test.request for name, test in self.tests.items()}} | self.direction_request

    @property
    def direction_request(self) -> dict[str, str]:
        return {"direction": self.directions[0]} if len(self.directions) == 1 else {}

    def as_requested(self, request: dict[str, Any], attachment: Callable[[str], bytes]) -> Design:
        """The design with the patches of a `request`. `attachment` gives a file by its hash."""
        by_name = request.get("tests", {"": request})
        tests = {name: from_request(each, attachment, self.rules) for name, each in by_name.items()}
        return replace(self, tests=tests, directions=_directions(request.get("direction"), self.conditions))

    @property
    def recipients(self) -> list[str]:
        """The conditions whose prompts are patched."""
        return [ROLES[direction][1] for direction in self.directions]

    def families(self, pairs: Sequence[Pair]) -> dict[str, list[str]]:
        """These pairs' families, each with the keys by which another run knows it, from all its constructions."""
        return {pair.family: self._keys[pair.family] for pair in pairs}

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {pair.family: [] for pair in self.table}
        numbered = keys.numbered(found)
        for pair in self.table:
            if pair.fault:
                continue
            found[pair.family].append(prompts_key(pair))
            if pair.family not in numbered:
                found[pair.family].append(contrast_key(pair))
            if self._only_recipient:
                found[pair.family].append(prompt_key(pair, self._only_recipient))
        return found

    @property
    def _only_recipient(self) -> str | None:
        """The one condition that is patched, if the study was frozen with one direction."""
        return ROLES[self.gated_directions[0]][1] if len(self.gated_directions) == 1 else None

    def prompt_keys(self, conditions: Collection[str] = CONDITIONS) -> dict[str, list[str]]:
        """Each family, with the keys of its prompts in these conditions."""
        found: dict[str, list[str]] = {}
        for pair in self.pairs:
            for condition in filter(conditions.__contains__, pair.prompts):
                found.setdefault(pair.family, []).extend(keys.of_prompt(pair.prompts[condition].text))
        return found

    def side(self, name: str) -> list[Pair]:
        """The pairs on one side of the split: train, development or confirmation."""
        return [pair for pair in self.pairs if self.sides[pair.family] == name]

    @property
    def materials(self) -> dict[str, Any]:
        files = {file.name: file.sha256 for file in self.study.files}
        return {"pairs": self._content} | ({"files": files} if files else {})

    @cached_property
    def _content(self) -> list[Any]:
        return [_content(pair) for pair in self.table]

    @property
    def shipped(self) -> str | None:
        """If the table is one that comes with patchstudy, the name of its folder."""
        for folder in (SHIPPED, *BUILT_IN.values()):
            if _shipped_content(folder) == self._content:
                return folder.name.replace("_", "-")
        return None

    @property
    def derivation(self) -> str:
        """Which rows were made one family, if the table's file had no families."""
        return next((pair.others[DERIVED] for pair in self.pairs if DERIVED in pair.others), "")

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
            if not self.rules.keeps_weights:  # those runs scale the weights' sizes to sum to 1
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
    def interval_rule(self) -> intervals.Rule:
        seeds = self.study.seeds
        return intervals.Rule(seeds.bootstrap, seeds.replicates, is_studentised=self.rules.studentises_pairs)


def _with_fit_on_resolved(test: Test, constructions: Collection[str]) -> Test:
    if isinstance(test, Patch) and test.fitted_subspace:
        return test.replace(subspace=test.fitted_subspace.with_fit_on_resolved(constructions))
    return test


def _directions(asked: str | None, conditions: Sequence[str]) -> list[str]:
    """The direction that is asked for, or else all that these conditions allow."""
    possible = [direction for direction in DIRECTIONS if ROLES[direction][1] in conditions]
    if asked in (None, "both"):
        return possible
    if asked not in possible:
        raise Refusal(f"The table has no source, so it cannot be patched {asked}. Leave out the direction.")
    return [asked]


def located(study: Path) -> Path:
    """The path that `--study` means. A built-in study's name gives its folder, unless a user's study has that name."""
    is_the_users = study.is_file() or (study / "study.toml").is_file()
    return study if is_the_users else BUILT_IN.get(str(study).casefold(), study)


def regions_of(pairs: Sequence[Pair]) -> list[str]:
    """The regions that any of these pairs marks, and then `end`."""
    return [*dict.fromkeys(region for pair in pairs for region in pair.regions), END]


def _content(pair: Pair) -> list[Any]:
    """What a pair says, as JSON that is the same however its table was saved."""
    prompts = [[prompt.text, prompt.stops] for prompt in pair.prompts.values()]
    answers = {name: str(answer) for name, answer in pair.answers.items()}
    content = [pair.family, pair.construction, pair.split, prompts, answers, pair.others, pair.fault]
    # What follows is there only if the above leaves it unclear, so that other pairs keep the hashes of earlier runs.
    starts = [prompt.longer_regions for prompt in pair.prompts.values()]
    sets = [[answer.members, answer.ids] for answer in pair.answers.values() if len(answer.members) != 1]
    return [*content, starts, sets] if any(starts) or sets else content


@cache
def _shipped_content(folder: Path) -> list[Any]:
    """What the pairs of a table that comes with patchstudy say."""
    return [_content(pair) for pair in read_pairs(TextFile.read(folder / TABLE)).pairs]


def _contrast_problems(study: Plan, constructions: list[str]) -> list[str]:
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
