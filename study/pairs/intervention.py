"""One test of a study: where it patches, with which edit, within which subspace and to what; or else a circuit."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from patchstudy.analysis import ResultError
from patchstudy.analysis.formats import TODAY, Rules
from patchstudy.analysis.pairs.circuits import mib
from patchstudy.analysis.runs.run import sha256
from patchstudy.analysis.stamps import ABLATIONS, BY_TOKEN, OF_MARGIN, circuit_in_words
from patchstudy.traces.job.graph import Receiver

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.flags import PatchFlags
from ..inputs.subspace import Directions, Subspace, overridden
from ..measure.sites import NamedSite, in_order, receivers, tidied
from .settings import STEPS, Patch

SWAP = "swap"
MAX_DOSES = 25
MAX_DOSE = 1e6


@dataclass(frozen=True)
class Largest:
    """The circuit of so many edges with the largest absolute scores, on the development families."""

    size: int
    steps: int

    @property
    def request(self) -> dict[str, Any]:
        return {"size": self.size, "steps": self.steps}


@dataclass(frozen=True)
class CircuitFile:
    """A circuit in MIB's JSON. Two are equal if their files have the same bytes."""

    sha256: str
    name: str = field(compare=False)
    data: bytes = field(compare=False, repr=False)
    content: mib.Circuit = field(compare=False, repr=False)

    @classmethod
    def of(cls, file: TextFile, name: str = "") -> CircuitFile:
        name = name or file.path.name
        try:
            content = mib.Circuit.read(file.data, name)
            if file.rules.refuses_unclear_inputs:
                mib.require_whole_edges(file.data, name)
        except ResultError as error:
            raise Refusal(str(error)) from None
        if not any(edge.in_graph for edge in content.edges.values()):
            raise Refusal(f"No edge of {name} has in_graph true, so its circuit is empty. Mark those that are in it.")
        return cls(sha256(file.data), name, file.data, content)

    @property
    def request(self) -> dict[str, Any]:
        return {"file": self.name, "sha256": self.sha256}


@dataclass(frozen=True)
class Intervention:
    written: tuple[str, ...] = ()  # its sites, where one may be a range of blocks
    edit: str = SWAP
    doses: tuple[float, ...] = ()  # in ascending order, if it steers
    subspace: Subspace | Directions | None = None
    to: tuple[str, ...] = ()  # the receivers that alone get the change, if it is a path
    circuit: Largest | CircuitFile | None = None  # in place of all the above
    rules: Rules = field(default=TODAY, compare=False)  # of its run's format

    @classmethod
    def planned(cls, keys: Patch, files: Mapping[str, TextFile]) -> Intervention:
        """The intervention that a study file describes. `files` has any files that it names."""
        if missing := [name for name in keys.files if name not in files]:
            raise Refusal(f"The study names {missing[0]}, which was not frozen with it.")
        if keys.circuit:
            is_a_size = isinstance(keys.circuit, int)
            return cls(
                circuit=Largest(int(keys.circuit), keys.steps)
                if is_a_size
                else CircuitFile.of(files[str(keys.circuit)])
            )
        subspace = Directions.of(files[keys.directions_file]) if keys.directions_file else keys.subspace
        return cls(tidied(keys.sites), keys.edit, _doses(keys.edit, keys.dose), subspace, tuple(receivers(keys.to)))

    @classmethod
    def requested(cls, request: Mapping[str, Any], attachment: Callable[[str], TextFile]) -> Intervention:
        """The inverse of `request`. `attachment` gives a file by its hash."""
        if circuit := request.get("circuit"):
            if "file" in circuit:
                return cls(circuit=CircuitFile.of(attachment(circuit["sha256"]), circuit["file"]))
            return cls(circuit=Largest(circuit["size"], circuit["steps"]))
        within = request.get("subspace")
        subspace: Subspace | Directions | None = None
        if within and within["method"] == "file":
            subspace = Directions.of(attachment(within["sha256"]), within["file"])
        elif within:
            subspace = Subspace.model_validate(within)
        doses, to = (tuple(request.get(key, ())) for key in ("dose", "to"))
        return cls(tuple(request["sites"]), request.get("edit", SWAP), doses, subspace, to)

    def with_flags(self, flags: PatchFlags, constructions: Collection[str]) -> Intervention:
        """The intervention as a command's flags change it."""
        if flags.circuit is not None:
            return self._with_circuit(flags.circuit, flags)
        if self.circuit and not flags.describe_a_patch:
            return self
        edit = flags.edit or self.edit
        if flags.doses and edit != "steer":
            raise Refusal("--dose is for steering. Add --edit steer.")
        subspace = overridden(self.subspace, flags.subspace)
        if isinstance(subspace, Subspace):
            subspace = subspace.with_fit_on_resolved(constructions)
        are_other_sites = flags.sites and in_order(flags.sites) != self.sites  # and not these, in another spelling
        written = tidied(flags.sites) if are_other_sites else self.written
        to = tuple(receivers(flags.to)) or self.to
        return Intervention(written, edit, _doses(edit, flags.doses or self.doses), subspace, to)

    def _with_circuit(self, given: int | TextFile, flags: PatchFlags) -> Intervention:
        """A circuit in this one's place."""
        if flags.describe_a_patch:
            raise Refusal("A circuit takes no --site, --edit, --subspace or --to. Give those to another test.")
        if isinstance(given, TextFile):
            return Intervention(circuit=CircuitFile.of(given))
        return Intervention(circuit=Largest(given, self._steps(flags)))

    def _steps(self, flags: PatchFlags) -> int:
        """The steps of the scores that a size is taken from: those given, or planned, or of the run's only search."""
        if flags.steps:
            return flags.steps
        if isinstance(self.circuit, Largest):
            return self.circuit.steps
        if len(flags.searched) > 1:
            raise Refusal(
                f"This run has edges' scores in {' and in '.join(map(str, flags.searched))} steps. "
                "Add --steps, to say which the circuit is taken from."
            )
        return flags.searched[0] if flags.searched else STEPS

    @property
    def is_named(self) -> bool:
        """Whether it has sites or a circuit, and so can be made."""
        return bool(self.written or self.circuit)

    @property
    def files(self) -> list[Directions | CircuitFile]:
        return [each for each in (self.subspace, self.circuit) if isinstance(each, Directions | CircuitFile)]

    @cached_property
    def receivers(self) -> tuple[Receiver, ...]:
        return tuple(receivers(self.to).values())

    @cached_property
    def sites(self) -> list[NamedSite]:
        return in_order(self.written)

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(site.region for site in self.sites))

    @property
    def fitted_subspace(self) -> Subspace | None:
        return self.subspace if isinstance(self.subspace, Subspace) else None

    @property
    def needs_means(self) -> bool:
        return self.edit in ("mean", "steer")

    @property
    def uses_mean_difference(self) -> bool:
        """Whether it steers, or is confined to the mean direction."""
        return self.edit == "steer" or (self.fitted_subspace is not None and self.fitted_subspace.method == "mean")

    @property
    def takes_means_by_token(self) -> bool:
        """Whether a span is ablated to a mean at each of its tokens. Older runs pool its tokens."""
        return self.edit == "mean" and self.rules.takes_means_by_token

    @property
    def is_share_of_margin(self) -> bool:
        """Whether its share is of the unpatched margin, and not of what the donor's whole prompt does."""
        return self.edit in ABLATIONS and self.rules.shares_of_margin

    @property
    def needs_a_fit(self) -> bool:
        return self.needs_means or self.fitted_subspace is not None

    @property
    def how(self) -> dict[str, Any]:
        """All but its sites, as JSON. A swap of the whole state is empty."""
        found: dict[str, Any] = {}
        if self.edit != SWAP:
            found["edit"] = self.edit
        if self.doses:
            found["dose"] = list(self.doses)
        if self.subspace:
            found["subspace"] = self.subspace.request
        if self.to:
            found["to"] = list(self.to)
        if self.circuit:
            found["circuit"] = self.circuit.request
        return found

    @property
    def request(self) -> dict[str, Any]:
        """The intervention as the history keeps it."""
        return {"sites": list(self.written)} | self.how

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes by which its result names all but its sites."""
        found: dict[str, Any] = {} if self.edit == SWAP else {"edit": self.edit}
        if self.is_share_of_margin:
            found["share_of"] = OF_MARGIN
        if self.takes_means_by_token:
            found["span_mean"] = BY_TOKEN
        if self.to:
            found["to"] = " + ".join(self.to)
        if self.circuit:
            found["circuit"] = circuit_in_words(self.circuit.request)
        if isinstance(self.circuit, CircuitFile):
            found["circuit_file_sha256"] = self.circuit.sha256
        return found | (self.subspace.attrs if self.subspace else {})


def _doses(edit: str, given: Sequence[float]) -> tuple[float, ...]:
    """An edit's doses: each once and in order, or 1 if none is given. Only steering has any."""
    if edit != "steer":
        return ()
    if len(given) > MAX_DOSES or not all(math.isfinite(dose) and abs(dose) <= MAX_DOSE for dose in given):
        raise Refusal(f"Give up to {MAX_DOSES} doses, each a number between −{MAX_DOSE:,.0f} and {MAX_DOSE:,.0f}.")
    return tuple(sorted({float(dose) + 0.0 for dose in given or [1]}))  # adding 0.0 makes −0.0 plain
