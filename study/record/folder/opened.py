"""A run at each step of its opening: as it is asked for, as it would be frozen, and in its folder."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Generic

from patchstudy.analysis.runs.history import Published
from patchstudy.analysis.runs.registration import Registration
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.chat import chat_frame
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.measure.models import LoadedModel, Model, importing
from patchstudy.study.measure.options import Options

from ..kind import D, Kind
from . import changes
from .run_folder import RunFolder


@dataclass(frozen=True)
class Request:
    """What was asked for. Whatever it leaves out comes from the run's record, or is built in."""

    run: Path | None = None
    models: Sequence[str | LoadedModel] = ()
    study: Path | None = None
    files: Mapping[str, Path | TextFile] = field(default_factory=dict)  # in place of the study's own
    choices: dict[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    panel: dict[str, str] = field(default_factory=dict)  # as in the record


@dataclass(frozen=True)
class Draft(Generic[D]):
    """A run as it would be frozen."""

    kind: Kind[D]
    path: Path
    files: dict[str, TextFile]
    design: D
    ladder: list[Model]
    registration: Registration
    options: Options
    request: Request  # held, since a model stays loaded only while someone holds it


@dataclass(frozen=True)
class Opened(Draft[D]):
    """A run that is frozen in its folder."""

    folder: RunFolder
    hashed: set[Model]  # those whose folders this command has already found unchanged

    @property
    def last_gated(self) -> Model:
        """The last model of the ladder whose gate has finished, whether or not it passed."""
        tried = self.folder.events.of(Published, "development")
        if not tried:
            raise Refusal(f"The gate in {self.path} has not finished. Run the same `dev-gate` command again.")
        return self.ladder[len(tried) - 1]

    def require_unchanged(self, model: Model) -> None:
        """Refuse a model whose files or chat template have changed since the run was frozen.

        Hashing a large folder is slow, so this waits until a stage is about to use the model.
        """
        if model not in self.hashed:
            with ThreadPool(1) as pool:  # hashing needs no interpreter, so it overlaps the imports
                hashing = pool.apply_async(changes.require_same_files, (model, self.path))
                with importing():
                    importlib.import_module("patchstudy.traces.models.checkpoint")
                hashing.get()
            self.hashed.add(model)
        [frozen] = (each for each in self.registration.models if each.name == model.name)
        if frozen.chat_template and frozen.chat_template != changes.chat_template(model):
            raise Refusal(f"{model.name}: its chat template has changed since {self.path} was frozen. Restore it.")
        is_older_chat = frozen.chat_template and not self.registration.rules.closes_reasoning
        if is_older_chat and chat_frame(model.checkpoint()).closes_reasoning:
            raise Refusal(
                f"{self.path} was frozen with prompts that end inside {model.name}'s reasoning, where an answer means "
                "nothing. Start a new run, which closes that block."
            )
