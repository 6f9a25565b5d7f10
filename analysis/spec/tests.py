"""A test: a patch at some sites, or a circuit.

Each has three outward forms: its table in a study file (`as_written`), its JSON in a run's history and in its result
(`request`), and the plain attributes that a user reads off that result (`attrs`). A new field must join all three.

A study's hash follows its file as it was spelt. So `as_written` keeps the user's spelling, which equality ignores.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from patchstudy.traces.job.graph import Receiver

from ..errors import Refusal
from ..formats import TODAY, Rules
from . import sites as site_names
from .edits import EDITS, STEER, SWAP, Edit
from .files import ARRAYS, CircuitFile, Directions, File, read_bytes
from .sites import NamedSite
from .subspace import METHODS, Subspace
from .values import ONE_OR_SEVERAL, Value, plain, several

STEPS, MAX_STEPS = 5, 100  # of EAP-IG
MAX_DOSES, MAX_DOSE = 25, 1e6


class Patch(Value):
    """What an edit changes, such as `Patch("subject@2")` or `Patch(["end@9.9", "end@9.6"], edit="mean")`.

    sites     one or several, which are patched together: REGION@BLOCK, with any .attention, .mlp or .HEAD
    edit      "swap", "zero", "mean" or "steer"
    dose      one or several, for steering
    subspace  "mean", "das", a dict such as {"method": "das", "rank": 2}, or your own directions, as a file or an array
    to        the receivers that alone get the change: "logits", "BLOCK.mlp", or "BLOCK.HEAD.q", .k or .v
    """

    sites: Annotated[tuple[str, ...], ONE_OR_SEVERAL] = ()
    edit: Edit = SWAP
    dose: Annotated[tuple[float, ...], ONE_OR_SEVERAL] = Field(default=(), validate_default=True)
    subspace: Subspace | Directions | None = None
    to: Annotated[tuple[str, ...], ONE_OR_SEVERAL] = ()

    _spelling: dict[str, list[Any]]  # of the lists as they were given, which a study's hash follows

    def __init__(self, /, sites: Any = (), **keys: Any) -> None:
        keys["sites"] = sites
        super().__init__(**keys)
        self._spelling = {key: list(several(keys[key])) for key in ("sites", "dose", "to") if key in keys}

    @pydantic.field_validator("sites", "to")
    @classmethod
    def _in_one_spelling(cls, texts: tuple[str, ...], info: pydantic.ValidationInfo) -> tuple[str, ...]:
        try:
            return site_names.tidied(texts) if info.field_name == "sites" else tuple(site_names.receivers(texts))
        except Refusal as refusal:
            raise ValueError(refusal) from None

    @pydantic.field_validator("edit", mode="plain")
    @classmethod
    def _by_name(cls, name: Any) -> Edit:
        if edit := EDITS.get(str(name).strip().lower()):
            return edit
        raise ValueError(f"choose from {', '.join(EDITS)}")

    @pydantic.field_validator("dose")
    @classmethod
    def _in_order(cls, doses: tuple[float, ...], info: pydantic.ValidationInfo) -> tuple[float, ...]:
        """Each dose once and in order. An edit that has doses has 1 by default."""
        if len(doses) > MAX_DOSES or any(abs(dose) > MAX_DOSE for dose in doses):
            raise ValueError(f"give up to {MAX_DOSES} doses, each between −{MAX_DOSE:,.0f} and {MAX_DOSE:,.0f}")
        if not doses and info.data.get("edit", SWAP).has_doses:
            return (1.0,)
        return tuple(sorted({dose + 0.0 for dose in doses}))  # adding 0.0 makes −0.0 plain

    @pydantic.field_validator("subspace", mode="plain")
    @classmethod
    def _fitted_or_read(cls, given: Any) -> Subspace | Directions | None:
        if given is None or isinstance(given, Subspace | Directions):
            return given
        if isinstance(given, dict):
            return Subspace.model_validate(given)
        if isinstance(plain(given), list | tuple):
            return Directions.of_array([plain(row) for row in plain(given)])
        name = str(given).strip().lower()
        if name in METHODS:
            return None if name == "none" else Subspace.model_validate({"method": name})
        if not name.endswith(ARRAYS):
            raise ValueError("give mean, das or none, or a .npy or .safetensors file")
        return Directions.of(*_read(given))

    def problems(self) -> Iterator[str]:
        if self.dose and not self.edit.has_doses:
            yield f"dose is for steering, not for {self.edit.noun}: add the edit steer"

    @property
    def is_named(self) -> bool:
        """Whether it says where, and so can be made. A map's does not, nor does one that leaves that to `confirm`."""
        return bool(self.sites)

    @property
    def named_sites(self) -> list[NamedSite]:
        """Its sites, with one for each block of a range, in the order in which a forward reaches them."""
        return site_names.in_order(self.sites)

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(site.region for site in self.named_sites))

    @property
    def receivers(self) -> tuple[Receiver, ...]:
        return tuple(site_names.receivers(self.to).values())

    @property
    def fitted_subspace(self) -> Subspace | None:
        return self.subspace if isinstance(self.subspace, Subspace) else None

    @property
    def needs_a_fit(self) -> bool:
        return self.edit.needs_means or self.fitted_subspace is not None

    @property
    def uses_mean_difference(self) -> bool:
        """Whether it steers, or is confined to the mean direction."""
        return self.edit == STEER or (self.fitted_subspace is not None and self.fitted_subspace.method == "mean")

    @property
    def files(self) -> list[File]:
        return [self.subspace] if isinstance(self.subspace, File) else []

    def as_written(self) -> dict[str, Any]:
        keys: dict[str, Any] = dict(self._spelling)
        if "edit" in self.given:
            keys["edit"] = str(self.edit)
        if isinstance(self.subspace, Subspace):
            keys["subspace"] = self.subspace.model_dump(exclude_unset=True)
        elif self.subspace:
            keys["subspace"] = self.subspace.name
        return keys

    @property
    def request(self) -> dict[str, Any]:
        keys = {
            "edit": "" if self.edit == SWAP else str(self.edit),
            "dose": list(self.dose),
            "subspace": self.subspace and self.subspace.request,
            "to": list(self.to),
        }
        return {"sites": list(self.sites)} | {key: value for key, value in keys.items() if value}

    @property
    def attrs(self) -> dict[str, Any]:
        keys = {"sites": self.where, "edit": self.request.get("edit"), "to": self.path}
        return {key: value for key, value in keys.items() if value} | (self.subspace.attrs if self.subspace else {})

    @property
    def where(self) -> str:
        """Its sites as text, as in "end@7.3 + end@7.9"."""
        return " + ".join(self.sites)

    @property
    def path(self) -> str:
        """Its receivers as text, as in "9.9.q + logits"."""
        return " + ".join(self.to)

    @property
    def how(self) -> str:
        """What follows its sites in a heading, as in ", by zero ablation, to logits". A plain swap has nothing."""
        clauses = {"by": "" if self.edit == SWAP else self.edit.noun, "to": self.path, "with": self.subspace}
        return "".join(f", {word} {what}" for word, what in clauses.items() if what)

    def __str__(self) -> str:
        where = f" at {self.where}" if self.sites else ""
        to = f", to {self.path} alone" if self.to else ""
        within = f", within {self.subspace}" if self.subspace else ""
        return f"{self.edit.at(self.dose)}{',' if self.dose and where else ''}{where}{to}{within}"


class Circuit(Value):
    """Whether a set of edges does the task, such as `Circuit(324)` or `Circuit("circuit.json")`.

    circuit  so many edges of largest score on the development families, or a file in MIB's JSON
    steps    of EAP-IG, for those scores. With 1 it is EAP.
    """

    circuit: int | CircuitFile
    steps: int = Field(default=STEPS, ge=1, le=MAX_STEPS)

    def __init__(self, /, circuit: Any, **keys: Any) -> None:
        super().__init__(circuit=circuit, **keys)

    @pydantic.field_validator("circuit", mode="plain")
    @classmethod
    def _size_or_file(cls, given: Any) -> int | CircuitFile:
        given = plain(given)
        if isinstance(given, str | os.PathLike):
            return CircuitFile.of(*_read(given))
        if isinstance(given, CircuitFile) or (type(given) is int and given > 0):
            return given
        raise ValueError("give a number of edges, at least 1, or a file in MIB's JSON")

    def problems(self) -> Iterator[str]:
        if "steps" in self.given and self.file:
            yield "steps is for a circuit that is given by its size"

    @property
    def file(self) -> CircuitFile | None:
        return self.circuit if isinstance(self.circuit, CircuitFile) else None

    @property
    def is_named(self) -> bool:
        return True

    @property
    def files(self) -> list[File]:
        return [self.file] if self.file else []

    def as_written(self) -> dict[str, Any]:
        return {"circuit": self.file.name} if self.file else self.given

    @property
    def request(self) -> dict[str, Any]:
        if self.file:
            return {"sites": [], "circuit": {"file": self.file.name, "sha256": self.file.sha256}}
        return {"sites": [], "circuit": {"size": self.circuit, "steps": self.steps}}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"circuit": str(self)} | ({"circuit_file_sha256": self.file.sha256} if self.file else {})

    @property
    def how(self) -> str:
        return f", with {self}"

    def __str__(self) -> str:
        if self.file:
            return f"the circuit in {self.file.name}"
        method = "EAP" if self.steps == 1 else f"EAP-IG in {self.steps} steps"
        return f"the {self.circuit:,} edges of largest score by {method}"


Test = Patch | Circuit
KEYS = (*Patch.model_fields, *Circuit.model_fields)  # of a test's table


def _read(given: Any) -> tuple[str, bytes]:
    path = Path(given).expanduser()
    return path.name, read_bytes(path)


def from_table(keys: Any) -> Test:
    """The test that a table of keys describes."""
    if isinstance(keys, Patch | Circuit):
        return keys
    if not isinstance(keys, dict):
        raise ValueError("give a Patch or a Circuit or, in a study file, a table of its keys")
    if "circuit" not in keys:
        return Patch(**keys)
    of_a_patch = {key: value for key, value in keys.items() if key in Patch.model_fields}
    if Patch(**of_a_patch) != Patch():  # a blank key, such as `sites = []`, may stand beside it
        raise ValueError("a circuit takes no sites, edit, subspace or receivers: give those to another test")
    return Circuit(**{key: value for key, value in keys.items() if key not in of_a_patch})


def from_request(
    request: Mapping[str, Any], attachment: Callable[[str], bytes] | None = None, rules: Rules = TODAY
) -> Test:
    """The inverse of `request`. `attachment` gives a file by its hash. Without it, a file is only named."""
    if circuit := request.get("circuit"):
        if "size" in circuit:
            return Circuit(circuit["size"], steps=circuit["steps"])
        if attachment:
            return Circuit(CircuitFile.of(circuit["file"], attachment(circuit["sha256"]), rules))
        return Circuit(CircuitFile(circuit["sha256"], circuit["file"], b""))
    keys = {key: value for key, value in request.items() if key in Patch.model_fields}
    if "file" in (within := request.get("subspace", {})):
        data = attachment(within["sha256"]) if attachment else b""
        keys["subspace"] = Directions(within["sha256"], within["file"], data, within["rank"])
    return Patch(**keys)
