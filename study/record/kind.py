"""What a kind of study tells the record about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

import xarray as xr

from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.runs.registration import FLOAT32, Registration
from patchstudy.analysis.spec import dictionaries
from patchstudy.analysis.spec.code import Code
from patchstudy.analysis.spec.sites import Sweep
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.analysis.stamps import FITS
from patchstudy.analysis.wording.parts import Part
from patchstudy.traces.job.queries import Query

from ..errors import Refusal
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.flags import Flags
from ..inputs.settings import Settings

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint

STUDY_FILE = "study.toml"
LINEAGE = "lineage.json"

_USUAL = {"precision": FLOAT32, "bos": True}  # of the optional choices. Any other is usually not made.

Families = dict[str, list[str]]  # by name, with the keys by which each is known again


class Design(Protocol):
    """A study with its materials: everything that is frozen but the model."""

    @property
    def study(self) -> Settings: ...
    @property
    def materials(self) -> dict[str, Any]:
        """By name, as JSON values that are equal however their files were saved."""


D = TypeVar("D", bound=Design)


@dataclass(frozen=True)
class Stage(Generic[D]):
    """One step of a study, such as its gate or a map. The driver runs it on a model, and publishes one result."""

    name: str  # of its result file
    measure: Callable[..., xr.Dataset]  # takes the design and a scorer
    evidence: Literal["gate", "confirmatory", "exploratory", "descriptive"]  # the most that it can be
    deviations: Sequence[Deviation] = ()
    request: dict[str, Any] | None = None  # if it can be asked for in several ways, each of which is kept
    check: Callable[[D, Checkpoint], object] = lambda *_: None  # refuses that request before any weights load
    # Stages that come first. `measure` takes their results as `fits`, under the same keys.
    fits: Mapping[str, Stage[D]] = field(default_factory=dict)
    check_fits: Callable[[D, Checkpoint, Any], object] = lambda *_: None  # refuses those, before the stage starts
    attachments: Sequence[bytes] = ()  # files that its request names by their hashes, which the run then keeps
    code: Sequence[Code] = ()  # the user's functions that it runs
    needs_a_trial: bool = False  # though it has none of those
    trial: Callable[[D, Engine], object] = lambda *_: None  # refuses what only the model can show, before it starts
    without_gradients: str = ""  # if it needs gradients: what a server cannot do then, and the remedy
    # Adds to what `measure` gave all that needs no model. A confirmation's scores are saved in between.
    analyse: Callable[[D, xr.Dataset], xr.Dataset] = lambda _, scores: scores


@dataclass(frozen=True)
class Unplanned:
    """Something that a confirmation tests, and that the study file did not say."""

    subject: str  # of a sentence, as in "The sites were"
    planned: str  # what the study file names in its place, if anything


@dataclass(frozen=True)
class Row:
    """A row of a study's materials, as a message names it."""

    family: str
    number: int | None = None  # in a spreadsheet, where a family may have several


@dataclass(frozen=True)
class Gated(Generic[D]):
    """What a kind adds if its first stage is a gate, whose result has `passed` along `model`."""

    # The families of one side of the split, by name. Two are the same if any of their keys is.
    families: Callable[[D, str], Families]
    site: Callable[[D, int | None], Any]  # as JSON, for a model of so many blocks if that is known
    families_with: Callable[[D, str], int]  # how many confirmation families have this contrast
    plan: Callable[[D, Mapping[str, int]], Iterable[Part]]  # in words, given each model's number of blocks
    keep_sides: Callable[[D, dict[str, str]], D]  # the design, with its ancestors' families where they had them
    warnings: Callable[[xr.Dataset], list[str]]  # about a gate's result, which amendments inherit
    confirmation: Callable[[D], Stage[D]]
    exploration: Callable[[D], Stage[D]]
    map: Callable[[D, Sweep], Stage[D]]
    with_flags: Callable[[D, Flags, Sequence[Circuit]], D]  # the design as these change it: see `flags.overridden`
    rows: Callable[[D], dict[str, Row]]  # of its materials, each under a key of its content
    is_studentised: Callable[[D], bool]  # or else its verdicts use a t interval
    circuit: Callable[[D, Flags], Stage[D]] | None = None  # scores the edges or the units
    # The design without what the study file says of its patches, except its subspace if that is to be kept.
    without_tests: Callable[[D, bool], D] = lambda design, _: design
    # The design, as a confirmation's request froze it. The function gives an attachment by its hash.
    as_requested: Callable[[D, dict[str, Any], Callable[[str], bytes]], D] = lambda design, *_: design
    reads_margins: Callable[[D], bool] = lambda _: False  # so that a look at its prompts, unpatched, may foretell it
    unplanned: Callable[[D], Iterable[Unplanned]] = lambda _: ()


@dataclass(frozen=True)
class Kind(Generic[D]):
    """A kind of study, such as V4 or minimal pairs: its files, how they are parsed, and its stages."""

    name: str
    shipped: Path  # the folder of the built-in study
    materials: tuple[str, ...]  # the names of the files beside the study file
    parse: Callable[[dict[str, TextFile], dict[str, Any]], D]  # takes those files and the choices
    align: Callable[[D, Checkpoint], Iterable[Part]]  # refuses what a tokenizer cannot serve, and shows some prompts
    first: Stage[D]
    choices: Mapping[str, Any] = field(default_factory=dict)  # flags that change what is measured, with defaults
    optional: tuple[str, ...] = ()  # any others, which are recorded only when they are made
    read: Callable[[Path], TextFile] = TextFile.read  # for its materials
    named_files: Callable[[TextFile], Iterable[str]] = lambda _: ()  # any others beside it that a study file names
    implied: Callable[[dict[str, TextFile]], dict[str, Any]] = lambda _: {}  # choices that the files make
    # Unpatched queries on which rounding's noise is measured, if the kind can be frozen below float32.
    noise_sample: Callable[[D, Checkpoint], Sequence[Query]] | None = None
    gated: Gated[D] | None = None
    # The next three give keys, by family or by text, by which any other study knows what this one has scored.
    prompts: Callable[[D], Families] = lambda _: {}
    # Of those prompts, the ones that a stage patches, given its name and its request.
    recipients: Callable[[D, str, dict[str, Any]], Families] = lambda *_: {}
    # Whole sentences: those that it scores or, if it has a gate, those that would give its confirmation's margins away.
    sentences: Callable[[D], Families] = lambda _: {}
    later: tuple[str, ...] = ()  # the names of any other stages
    marker: str | None = None  # a setting that only its study files have, if users can write them
    show: Callable[[D], Iterable[Part]] = lambda _: ()  # the materials, for `check`
    takes_several_models: bool = False  # each of which is scored, along `model` in its first result
    is_protocol: bool = True  # so that other settings, materials and models are deviations
    deviations: Callable[[D], list[Deviation]] = lambda _: []  # any others
    audit: Callable[[D, str, xr.Dataset], list[str]] | None = None  # holds a named result to the frozen design
    # How today's rules would change a result of an older format.
    reading_today: Callable[[D, xr.Dataset], Iterable[Deviation]] = lambda *_: ()
    code: Callable[[D], Sequence[Code]] = lambda _: ()  # the user's functions among its files
    laptop: str = ""  # commands that work without the protocol's own models

    def gather(
        self, study: Path | None = None, given: Mapping[str, Path | TextFile] | None = None
    ) -> dict[str, TextFile]:
        """Read a study's files, or else the built-in one's, with any given ones in place of the study's."""
        file = study_file(study or self.shipped)
        places = {STUDY_FILE: file, **{name: file.parent / name for name in self.materials}, **(given or {})}
        paths = {name: place for name, place in places.items() if isinstance(place, Path)}
        for name, path in paths.items():
            if path.parent == self.shipped and not path.exists():
                raise Refusal(f"No {Path(name).stem} are named. Add --{Path(name).stem} FILE.")
        if lineage := lineage_beside(paths.values()):
            places[LINEAGE] = lineage
        files = {name: self.file(name, place) for name, place in places.items()}
        named = [name for name in self.named_files(files[STUDY_FILE]) if name not in files]
        return files | {name: self.file(name, file.parent / name) for name in named}

    def file(self, name: str, place: Path | TextFile) -> TextFile:
        """Read one of a study's files, unless Python made it: a material in this kind's way, and any other as text."""
        if isinstance(place, TextFile):
            return place
        if name in self.materials:
            return self.read(place)
        is_a_dictionary = (place / dictionaries.CONFIG).exists()
        return (
            TextFile(place, dictionaries.card_of(place)) if is_a_dictionary else TextFile.read(place, MAX_LARGE_BYTES)
        )

    def design(self, files: dict[str, TextFile], registration: Registration) -> D:
        """Parse a run's files with its frozen choices. In an amendment, families keep the sides that they had."""
        design = self.parse(files, registration.choices)
        if self.gated and registration.lineage:
            return self.gated.keep_sides(design, registration.lineage.sides)
        return design

    @property
    def stages(self) -> list[str]:
        """The name of every stage that a run of this kind can have."""
        names = [self.first.name, *self.later]
        if self.gated:
            names += ["confirmation", "exploration", "map", "circuit", *FITS]
        return names

    def settled(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The choices to freeze: the given ones, over the defaults.

        An optional choice that is not made leaves no trace, nor does a usual one, so that runs compare as they should.
        """
        chosen = {**self.choices, **given}
        return {
            name: value
            for name, value in chosen.items()
            if name in self.choices or (value != _USUAL[name] if name in _USUAL else value)
        }

    def ships(self, file: Path) -> bool:
        """Whether a file belongs to a built-in study."""
        return self.shipped in (file.parent, file.parent.parent)

    def built_in(self) -> D:
        return self.parse(self.gather(), dict(self.choices))


# Every kind, by the name that a run's record gives it. `study/kinds.py` fills this in.
STUDY_KINDS: dict[str, Kind[Any]] = {}


def study_file(study: Path) -> Path:
    """The study file that a path means: itself, or the one in that folder."""
    return study / STUDY_FILE if study.is_dir() else study


def lineage_beside(files: Iterable[Path]) -> Path | None:
    """Find the lineage beside any of these files. Refuses two that differ.

    Materials taken from an amended study bring its lineage, with or without its study file.
    """
    lineages = [file.parent / LINEAGE for file in files if (file.parent / LINEAGE).exists()]
    if len({path.read_bytes() for path in lineages}) > 1:
        places = " and ".join(dict.fromkeys(str(path.parent) for path in lineages))
        raise Refusal(f"{places} are different amendments. Take the study and its materials from one of them.")
    return lineages[0] if lineages else None
