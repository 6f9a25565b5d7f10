"""How an option is declared, and the options that every stage has: where and how a model runs.

None of those is part of a study, and a run records them. `patchstudy --help` reads this file, so it imports
pydantic only to check a value.
"""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ..errors import Refusal


@dataclass(frozen=True)
class Option:
    """All that there is to say of an option besides its type: `Annotated[int | None, Option("Its help.", min=1)]`."""

    help: str
    min: float | None = None  # of the number, or of each number in a list
    max: float | None = None
    # The rest concern only the command line.
    positional: bool = False  # an argument, with no flag
    opposite: str | None = None  # the flag that sets a bool to False
    case_sensitive: bool = False  # for the choices of a Literal
    command_line_type: Any = None  # where Python takes `Any`
    only_once: bool = False  # refuse a second use of the flag, which would silently replace the first
    makes_another_run: bool = False  # after --then, `check`, `register` or `dev-gate` with it leaves the chain's run


def declaration(annotation: Any) -> tuple[Any, Option | None]:
    """Split an annotation into its type and its Option, if it has one."""
    if get_origin(annotation) is Annotated:
        python_type, option = get_args(annotation)
        return python_type, option
    return annotation, None


def alternatives(python_type: Any) -> tuple[Any, ...]:
    """List the members of a union. Any other type is its only member."""
    return get_args(python_type) if get_origin(python_type) in (Union, UnionType) else (python_type,)


def type_to_check(annotation: Any) -> Any:
    """Give an option's type with its limits on each number, as pydantic checks it."""
    from pydantic import Field

    python_type, option = declaration(annotation)
    if option is None:
        return python_type
    members = alternatives(python_type)
    if option.min is not None or option.max is not None:
        limits = Field(ge=option.min, le=option.max)
        members = tuple(_limited(member, limits) for member in members)
    return functools.reduce(operator.or_, members)


def _limited(python_type: Any, limits: Any) -> Any:
    """Attach the limits to a number, or to the numbers in a sequence."""
    if python_type in (int, float):
        return Annotated[python_type, limits]
    if get_origin(python_type) is Sequence:
        [item] = get_args(python_type)
        return Sequence[_limited(item, limits)]  # type: ignore[misc]
    return python_type


Engine = Annotated[
    Literal["tree", "literal"] | None, Option("tree (the default), or one forward per candidate.", case_sensitive=True)
]
Remote = Annotated[bool | None, Option("Run on the NDIF server at NDIF_HOST.", opposite="--local")]
Device = Annotated[str | None, Option("cpu or cuda[:N]. By default, CUDA where there is one.")]
DeviceMap = Annotated[str | None, Option("`auto` spreads the model over GPUs, memory and disk.")]
MaxMemory = Annotated[list[str] | None, Option("A device map's limit, as 0=70GiB or cpu=30GB.")]
BatchSize = Annotated[
    int | None, Option("Families in one forward, or one remote job. By default, as memory allows.", min=1, max=64)
]
Workers = Annotated[
    int | None, Option("Share the work among so many processes, each with a GPU or some cores.", min=1, max=64)
]
AllowReducedPrecision = Annotated[bool | None, Option("Go on below the frozen precision, stamped exploratory.")]
TrustCode = Annotated[bool | None, Option("Run a study's own Python functions, which someone else froze.")]
Disclose = Annotated[str | None, Option("Why patchstudy's source changed since the run was frozen.")]
_NOT_INHERITED = ("workers", "disclose", "trust_code")  # each holds only for the command that it is given to


@dataclass(frozen=True, kw_only=True)
class Options:
    """The `**options` of every stage. None means not given: a later stage then takes the value from the record."""

    engine: Engine = None
    remote: Remote = None
    device: Device = None
    device_map: DeviceMap = None
    max_memory: MaxMemory = None
    batch_size: BatchSize = None
    workers: Workers = None
    allow_reduced_precision: AllowReducedPrecision = None
    disclose: Disclose = None
    trust_code: TrustCode = None

    @staticmethod
    def checked(values: dict[str, Any]) -> "Options":
        """Make Options from a user's or a record's values. A wrong name or value raises pydantic's ValidationError."""
        return Options(**dict(_checker().model_validate(values)))

    @property
    def settings(self) -> dict[str, Any]:
        """The options that were given, as a run records them for its later stages."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: value for name, value in given.items() if name not in _NOT_INHERITED}

    def over(self, recorded: dict[str, Any]) -> "Options":
        """Fill in what was not given from a run's recorded settings."""
        if self.device or self.device_map or self.remote:  # one placement replaces another whole
            recorded = recorded | dict.fromkeys(["remote", "device", "device_map", "max_memory"])
        return Options.checked(recorded | self.settings | {name: getattr(self, name) for name in _NOT_INHERITED})

    def limits(self) -> dict[Any, str] | None:
        """Give a device map's limits, as accelerate takes them. Refuses placements that contradict one another."""
        placements = [placement for placement in (self.remote, self.device, self.device_map) if placement]
        if len(placements) > 1:
            raise Refusal("Give only one of --remote, --device and --device-map.")
        if self.max_memory and not self.device_map:
            raise Refusal("--max-memory limits a device map: add --device-map auto.")
        limits: dict[Any, str] = {}
        for text in self.max_memory or ():
            parts = re.fullmatch(r"(cpu|\d+)=(\d+(?:\.\d+)?[KMG]i?B)", text)
            if not parts:
                raise Refusal(f"--max-memory {text} is not understood. Write it as cpu=30GB, or 0=70GiB for a GPU.")
            device, size = parts.groups()
            limits[int(device) if device.isdigit() else device] = size
        return limits or None


@functools.cache
def _checker() -> Any:
    """Build the pydantic model that has the fields of Options, and no others."""
    import pydantic

    declared: dict[str, Any] = {field.name: (type_to_check(field.type), field.default) for field in fields(Options)}
    return pydantic.create_model(Options.__name__, __config__=pydantic.ConfigDict(extra="forbid"), **declared)
