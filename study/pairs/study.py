"""A whole study of minimal pairs as one value, which Python can build, and which a folder can hold."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import tomli_w
from pydantic import Field

from patchstudy.analysis.wording.phrases import listed

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..record.folder import storage
from ..record.kind import LINEAGE, STUDY_FILE, lineage_beside
from . import stages
from .design import TABLE, Design, located
from .kind import PAIRS, table_of
from .settings import Plan
from .table.converted import Converted


@dataclass(frozen=True)
class Pairs:
    """A table of pairs, as it was when its study was built."""

    data: bytes
    lineage: bytes  # any lineage.json beside it, by which an amended study remembers its parents
    file: TextFile = field(compare=False)

    @classmethod
    def of(cls, given: Any) -> Pairs:
        """Read a table from a path, a DataFrame or a list of dicts."""
        if isinstance(given, Pairs):
            return given
        if not isinstance(given, str | os.PathLike):
            table = table_of(given)
            return cls(table.data, b"", table)
        path = Path(given).expanduser()
        table, lineage = PAIRS.read(path), lineage_beside([path])
        return cls(table.data, PAIRS.file(LINEAGE, lineage).data if lineage else b"", table)

    def __repr__(self) -> str:
        return f"<the table in {self.file.path}>"


class Study(Plan):
    """A study of minimal pairs, for `study=`. It has every key of the study file, and `pairs`.

    pairs       a table's path, a DataFrame, or a list with a dict for each pair
    tests       a Patch, a Read or a Circuit for each name
    hypotheses  a Hypothesis for each name
    models      hub ids or folders. Each is tried only if the one before fails the gate.

    One that could never be confirmed is refused, as far as that can be told without a model.
    """

    pairs: Pairs = Field(exclude=True)

    def __init__(self, /, **keys: Any) -> None:
        if "pairs" not in keys:
            raise Refusal("A study needs pairs=: a table's path, a DataFrame, or a list with a dict for each pair.")
        super().__init__(**keys)
        design = self._design()
        faults = [f"{pair.name}: {pair.fault}" for pair in design.pairs if pair.fault]
        refuse_any(f"{self.pairs.file.path} cannot be used:", faults)
        stages.require_confirmable(design)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_its_table(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Read the table. A published one is converted to our layout, whose text must then be read exactly."""
        pairs = Pairs.of(keys["pairs"])
        if isinstance(pairs.file, Converted):
            keys = {"text": "exact", "direction": pairs.file.direction or None} | keys
        return keys | {"pairs": pairs}

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Study:
        """The study in a folder, or a built-in study of pairs by its name: agreement, garden-path or ioi."""
        files = PAIRS.gather(located(Path(folder).expanduser()))
        lineage = files[LINEAGE].data if LINEAGE in files else b""
        return cls(**Plan.of(files[STUDY_FILE], files).set_keys, pairs=Pairs(files[TABLE].data, lineage, files[TABLE]))

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Write the study in a new or empty folder, which `--study` and `Study.read` then take. Returns the folder."""
        if isinstance(table := self.pairs.file, Converted) and table.presumes_gpt2:
            raise Refusal(
                f"{table.path} does not say whose token ids it has, and a copy would claim that they are GPT-2's. "
                "Add a column idx_tokenizer, such as gpt2."
            )
        data = {name: file.data for name, file in self.as_files().items()}
        return storage.write_study(Path(folder).expanduser(), data)

    def as_files(self) -> dict[str, TextFile]:
        """The files that `write` writes, and that a run freezes."""
        data = {STUDY_FILE: tomli_w.dumps(self.as_written()).encode()}
        data |= {file.name: file.data for file in self.files}
        if self.pairs.lineage:
            data[LINEAGE] = self.pairs.lineage
        return {name: TextFile(Path(name), content) for name, content in data.items()} | {TABLE: self.pairs.file}

    def _design(self) -> Design:
        """The study as a run would parse it, given no flags."""
        files = self.as_files()
        return PAIRS.parse(files, PAIRS.settled(PAIRS.implied(files)))

    def summary(self) -> dict[str, str]:
        design = self._design()
        rows = {"Study": self.name, "question": self.question, "models": ", ".join(self.models)}
        rows |= {key: str(self.set_keys.get(key) or "") for key in ("direction", "text", "precision")}
        rows["BOS"] = "none" if self.bos is False else ""
        rows["pairs"] = f"{len(design.pairs)} in {design.count(design.pairs)} families"
        if len(design.constructions) > 1:
            rows["constructions"] = listed(design.constructions, 12)
        rows |= {f"test {name}".strip(): str(test) for name, test in self.tests.items()}
        rows |= {f"hypothesis {name}": str(hypothesis) for name, hypothesis in self.hypotheses.items()}
        return {key: value for key, value in rows.items() if value}

    def __str__(self) -> str:
        return "\n".join(f"{key}: {value}" for key, value in self.summary().items())

    __repr__ = __str__
