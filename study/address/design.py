"""An ADDRESS-style study with its facts and wordings. The shipped study.toml explains each key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from patchstudy.analysis.spec.values import Section

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.settings import FIELD, Settings
from ..inputs.tables import MAX_CELL, column_name, read_table, repeats

MIN_ENTITIES = 8
MIN_RECIPIENTS = 48
MAX_PROMPTS = 5_000
Share = Annotated[float, Field(ge=0, le=1)]


class Continent(Section):
    phrase: str
    example: dict[str, str]


class SameLayerGate(Section):
    relation: Share
    entity: Share
    binding: Share


class Readers(Section):
    folds: int = Field(ge=2, le=20)
    components: int = Field(ge=1)
    ridge: float = Field(gt=0)
    min_examples: int = Field(ge=2)
    counts_at: SameLayerGate


class Verdicts(Section):
    endpoint: Share
    gain: Share
    neutral: Share
    lead: Share
    t4_retention: Share
    loss: Share
    recovery: Share
    controls: Share


class Study(Settings):
    recipients: int = Field(ge=MIN_RECIPIENTS, le=MAX_PROMPTS)
    seed: int = Field(ge=0, lt=2**31)
    depths: list[int] = Field(min_length=2, max_length=12)
    depths_of: int = Field(ge=2)
    relations: dict[str, str] = Field(min_length=2, max_length=10)
    continent: Continent | None = None
    readers: Readers
    verdicts: Verdicts

    def scaled_depths(self, blocks: int) -> list[int]:
        """Scale the depths, which are for a model of `depths_of` blocks, to blocks from 1 to the last of this one."""
        scaled = (round(depth * blocks / self.depths_of) for depth in self.depths)
        return sorted({min(max(depth, 1), blocks - 1) for depth in scaled})

    def problems(self) -> list[str]:
        problems = [
            f"relations.{name}: name it as a lower-case column of facts.csv, other than entity"
            for name in self.relations
            if name != column_name(name) or name == "entity"
        ]
        if len(set(self.relations.values())) < len(self.relations):
            problems.append("relations: each needs a text of its own")
        if not all(0 < depth < self.depths_of for depth in self.depths):
            problems.append("depths must lie between 1 and depths_of − 1")
        return problems


@dataclass(frozen=True)
class Design:
    study: Study
    facts: list[dict[str, str]]
    wordings: list[str]
    continent: bool = False
    entity_splice: bool = False

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        """Read the study file, the facts and the wordings. Refuses too few prompts, or too many."""
        if "chat" in choices:
            raise Refusal("ADDRESS-BUILD-1 uses raw text. Leave out --chat.")
        study = Study.parse(files["study.toml"])
        facts = _facts(files["facts.csv"], study)
        wordings = _wordings(files["wordings.txt"], study)
        design = cls(study, facts, wordings, **choices)
        prompts = len(design.facts) * len(study.relations) * len(design.wordings)
        if not study.recipients <= prompts <= MAX_PROMPTS:
            limits = f"from {study.recipients} (the recipients) to the limit of {MAX_PROMPTS}"
            refuse_any("The study cannot be used:", [f"its facts and wordings make {prompts} prompts, not {limits}"])
        return design

    @property
    def materials(self) -> dict[str, Any]:
        return {"facts": self.facts, "wordings": self.wordings}


def _facts(file: TextFile, study: Study) -> list[dict[str, str]]:
    """Read a row for each entity, with its answer to each relation, sorted by entity."""
    table = read_table(file, ["entity", *study.relations], optional=["continent"])
    problems = repeats({number: row["entity"] for number, row in table.items()}, "entity")
    if len(table) < MIN_ENTITIES:
        problems.append(f"there are {len(table)} entities, and the study needs {MIN_ENTITIES}")
    refuse_any(f"{file.path} cannot be used:", problems)
    return sorted(table.values(), key=lambda row: row["entity"])


def _wordings(file: TextFile, study: Study) -> list[str]:
    """Read and sort the templates, one to a line. A field may be in any letter case."""
    lines = {
        number: FIELD.sub(lambda field: f"{{{column_name(field[1])}}}", line)
        for number, line in enumerate(file.lines, 1)
        if line
    }
    problems = repeats(lines, "wording")
    for number, line in lines.items():
        if sorted(FIELD.findall(line)) != ["entity", "relation"]:
            problems.append(f"row {number} must hold {{entity}} and {{relation}}, once each, and no other field")
        if len(line) > MAX_CELL:
            problems.append(f"row {number} is over the limit of {MAX_CELL} characters")
    if len(lines) < study.readers.folds:
        problems.append(f"there are {len(lines)} wordings, and readers.folds needs {study.readers.folds}")
    refuse_any(f"{file.path} cannot be used:", problems)
    return sorted(lines.values())
