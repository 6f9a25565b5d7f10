"""A V4-style study with its materials: everything that is frozen but the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from patchstudy.analysis.formats import Rules
from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.subspace import Subspace
from patchstudy.analysis.spec.tests import Patch
from patchstudy.analysis.stats.intervals import Rule

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.flags import Flags, overridden, refuse_for_pairs_only
from ..inputs.split import SIDES, divide
from ..inputs.tables import read_table, repeats
from .schema import Study

MAX_DEMONSTRATION_CHARACTERS = 10_000

Family = dict[str, str]


@dataclass(frozen=True)
class Design:
    study: Study
    families: list[Family]  # in the order of the split
    demonstrations: str
    sides: dict[str, str]  # by event
    chat: bool
    rules: Rules  # of its run's format
    subspace: Subspace | None = None  # for `explore` and `map`

    def __hash__(self) -> int:
        return hash((self.demonstrations, *self.sides))

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        """Read the study file, the families and the demonstrations, and split the families."""
        study = Study.parse(files["study.toml"])
        families = {row["event"]: row for row in _families(files["families.csv"], study)}
        sides = divide(families, study.seeds.split, {})
        demonstrations = _demonstrations(files["demonstrations.txt"])
        in_split_order = [families[event] for event in sides]
        return cls(study, in_split_order, demonstrations, sides, choices.get("chat", False), files["study.toml"].rules)

    def keep_sides(self, kept: dict[str, str]) -> Design:
        """Split the families again, keeping the sides that an amended study's ancestors gave them."""
        sides = divide(self.sides, self.study.seeds.split, kept)
        for side in SIDES:
            if [*sides.values()].count(side) < 2:
                raise Refusal(
                    f"An amendment keeps each family on its side of the split, which leaves fewer than two for {side}. "
                    "Add new families."
                )
        return replace(self, sides=sides)

    def with_flags(self, flags: Flags, _searched: Sequence[object] = ()) -> Design:
        """Give the design with the subspace that the flags ask for, if any."""
        if "sites" in flags or "test" in flags:
            raise Refusal(
                "This study's site stands in its study file. Leave out --site; to change it, amend the study."
            )
        refuse_for_pairs_only(edit=flags.get("edit", "swap") != "swap")
        refuse_for_pairs_only(
            **{key: True for key in flags if key not in ("edit", "subspace", "rank", "fit_on", "seed")}
        )
        patch = overridden(Patch(), flags)
        assert isinstance(patch, Patch)
        subspace = patch.subspace
        if isinstance(subspace, Directions):
            raise Refusal("A file of directions is for a study of minimal pairs. Use --subspace mean.")
        if subspace and subspace.method == "das":
            raise Refusal(
                "DAS trains toward the donor's answer, and here a prompt has the same answer with and without its gap. "
                "Use --subspace mean."
            )
        return replace(self, subspace=subspace and subspace.with_fit_on_resolved(self.study.constructions))

    def side(self, name: str) -> list[Family]:
        """Give the families on one side of the split, sorted by event."""
        families = [family for family in self.families if self.sides[family["event"]] == name]
        return sorted(families, key=lambda family: family["event"])

    @property
    def development(self) -> list[Family]:
        return self.side("development")

    @property
    def interval_rule(self) -> Rule:
        """V4's own interval is prescribed. A study with a name of its own gets that of minimal pairs."""
        seeds = self.study.seeds
        return Rule(seeds.bootstrap, seeds.replicates, self.rules.studentises_intervals and not self.study.is_called_v4)

    @property
    def materials(self) -> dict[str, Any]:
        return {
            "families": sorted(self.families, key=lambda family: family["event"]),
            "demonstrations": self.demonstrations,
        }


def _families(file: TextFile, study: Study) -> list[Family]:
    """Read the families. Refuses a repeated event, words that must differ and do not, or an uneven split."""
    table = read_table(file, study.columns)
    problems = repeats({number: row["event"] for number, row in table.items()}, "event")
    for number, row in table.items():
        for one, other in [("participant_a", "participant_b"), *study.controls.lexical.items()]:
            if row.get(one, "").casefold() == row[other].casefold():
                problems.append(f"row {number} has {row[other]!r} as both {one} and {other}: they must differ")
    if len(table) % 2 or len(table) < 4:
        problems.append(
            f"there are {len(table)} families, ending at row {max(table)}: "
            "the split into halves needs an even number, from four up"
        )
    refuse_any(f"{file.path} cannot be used:", problems)
    return list(table.values())


def _demonstrations(file: TextFile) -> str:
    """Read the demonstrations, with at most one blank line between them."""
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(file.lines)).strip()
    if len(text) > MAX_DEMONSTRATION_CHARACTERS:
        raise Refusal(f"{file.path} is over the limit of {MAX_DEMONSTRATION_CHARACTERS} characters. Shorten it.")
    return text
