"""A run's history: one typed, versioned event to a line. `Run` reads these, and `study.record` writes them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ..deviations import Code, Deviation, read


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Event(BaseModel):
    """A line without a `version` is of version 1. A field added later needs a default, or a new version."""

    model_config = ConfigDict(frozen=True)

    event: str
    version: Literal[1] = 1
    time: str = Field(default_factory=now)


class Frozen(Event):
    event: Literal["frozen"] = "frozen"
    record: str  # the hash of record.json


class Registered(Event):
    event: Literal["registered"] = "registered"
    sha256: str  # of preregistration.md


class Disclosed(Event):
    """patchstudy's source changed after freezing."""

    event: Literal["disclosed"] = "disclosed"
    reason: str
    source: str


class StageEvent(Event):
    stage: str


class Started(StageEvent):
    event: Literal["started"] = "started"
    model: str
    request: dict[str, Any] | None = None  # for a stage that can be asked for in several ways
    options: dict[str, Any]
    versions: dict[str, str]
    machine: dict[str, Any]


class Observed(StageEvent):
    """The numerics, as seen where the model ran."""

    event: Literal["observed"] = "observed"
    dtype: str
    eager_attention: bool
    true_float32: bool
    device: str
    commit: str | None
    weights: str | None = None  # checksums, by which a copy of the model is known: see `same_weights`
    float32_head: bool | None = None
    swapped_kernels: list[str] | None = None  # None if they could not be observed
    batch_bytes: int | None = None  # the memory that a batch was allowed
    blocks: int | None = None
    takes_positions: bool | None = None
    one_stream: bool | None = None
    future_effect: float | None = None
    input_effect: float | None = None
    products: str | None = None  # how the tree multiplied matrices
    reduced: bool
    deviations: list[str]
    deviation_codes: list[str] | None = None  # formats 1 and 2 have none

    @property
    def findings(self) -> list[Deviation]:
        """The deviations that were seen in the numerics."""
        return read(self.deviations, self.deviation_codes)


def same_weights(one: str | None, other: str | None) -> bool:
    """Whether two models' `weights` share a checksum: that of their exact values, or that of those in bfloat16."""
    return not set((one or "").split()).isdisjoint((other or "").split())


class Judged(StageEvent):
    """What the rules of evidence found for a confirmation, before it scored, and again if that changed."""

    event: Literal["judged"] = "judged"
    against: list[str]
    disclosed: list[str]
    disclosed_codes: list[str] | None = None  # formats 1 and 2 have none

    @property
    def findings(self) -> list[Deviation]:
        """What must be disclosed, and then each earlier look that counts against the confirmation."""
        second_looks = [Deviation(Code.SECOND_LOOK, text) for text in self.against]
        return [*read(self.disclosed, self.disclosed_codes), *second_looks]


class Saved(StageEvent):
    """One job's scores."""

    event: Literal["saved"] = "saved"
    part: str
    sha256: str
    families: list[str] | None = None  # not known in format 1


class Published(StageEvent):
    event: Literal["result"] = "result"
    sha256: str
    final: bool  # false while a ladder has another model to try
    passed: bool | None = None  # for a gate
    model: str | None = None


class Ended(StageEvent):
    event: Literal["ended"] = "ended"
    outcome: str
    seconds: float | None = None
    peak_bytes: int | None = None
    devices: list[str] | None = None
    processes: int | None = None
    threads: int | None = None  # this and the next two are of the first process
    gpus: list[str] | None = None
    peak_gpu_bytes: int | None = None
    remote_jobs: int | None = None
    batch_size: int | None = None  # the largest


_EVENT: TypeAdapter[Event] = TypeAdapter(
    Annotated[
        Frozen | Registered | Disclosed | Started | Observed | Judged | Saved | Published | Ended,
        Field(discriminator="event"),
    ]
)
E = TypeVar("E", bound=Event)


@dataclass
class Attempt:
    """One try at a stage on one model: a `Started` event, and those that follow it."""

    started: Started
    observed: Observed | None = None
    judged: list[Judged] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    published: Published | None = None
    ended: Ended | None = None

    @property
    def stage(self) -> str:
        return self.started.stage

    @property
    def model(self) -> str:
        return self.started.model


class History:
    def __init__(self, data: bytes) -> None:
        """Parse the bytes of history.jsonl. Raises ValueError if a whole line is no event."""
        self.lines: list[dict[str, Any]] = []  # as written, with the hashes that chain them
        self._events: list[Event] = []
        *lines, last = data.split(b"\n")
        for line in filter(bytes.strip, lines):
            self.add(json.loads(line))
        self.is_torn = bool(last)
        with suppress(ValueError):  # a kill or a full disk may have left half a line, which never happened
            self.add(json.loads(last))

    def add(self, line: dict[str, Any]) -> None:
        self._events.append(_EVENT.validate_python(line))
        self.lines.append(line)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._events)

    def of(self, kind: type[E], stage: str | None = None) -> list[E]:
        """The events of this type, in order, and only those of `stage` if it is given."""
        events = [event for event in self._events if isinstance(event, kind)]
        if stage is None:
            return events
        return [event for event in events if getattr(event, "stage", None) == stage]

    def finished(self, stage: str) -> bool:
        """Whether the stage has published its final result."""
        return any(event.final for event in self.of(Published, stage))

    def attempts(self) -> list[Attempt]:
        """Group the events into attempts, each of which begins at a `Started`."""
        found: list[Attempt] = []
        for event in self._events:
            match event:
                case Started():
                    found.append(Attempt(event))
                case Observed() if found:
                    found[-1].observed = event
                case Judged() if found:
                    found[-1].judged.append(event)
                case Saved() if found:
                    found[-1].saved.append(event)
                case Published() if found:
                    found[-1].published = event
                case Ended() if found:
                    found[-1].ended = event
        return found
