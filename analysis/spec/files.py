"""The files that a test can name: directions, vectors and circuits. Each is read when the test is built."""

from __future__ import annotations

import hashlib
import io
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from ..errors import Refusal
from ..formats import TODAY, Rules

MAX_LARGE_BYTES = 20_000_000  # one of these files, a table of pairs or of sentences, or what a run derives from one
ARRAYS = (".npy", ".safetensors")


def read_bytes(path: Path, limit: int = MAX_LARGE_BYTES) -> bytes:
    """A user's file, of up to `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise Refusal(f"{path} is over the limit of {limit // 10**6} MB. Is it the right file?")
    return data


def read_named(given: Any) -> tuple[str, bytes]:
    """The name and the bytes of the file at a path."""
    path = Path(given).expanduser()
    return path.name, read_bytes(path)


@dataclass(frozen=True)
class File:
    """Two are equal if they have the same bytes. One that a result names has no `data`."""

    sha256: str
    name: str = field(compare=False)
    data: bytes = field(compare=False, repr=False)


@dataclass(frozen=True)
class Directions(File):
    """The user's own directions: the rows of a .npy or .safetensors array."""

    rank: int

    @classmethod
    def of(cls, name: str, data: bytes) -> Directions:
        return cls(hashlib.sha256(data).hexdigest(), name, data, _orthonormal(name, data).shape[1])

    @classmethod
    def of_array(cls, rows: Any) -> Directions:
        """Rows that are in memory, as a file that is named by its hash."""
        return cls.of(*_as_a_file("directions", rows))

    @cached_property
    def columns(self) -> np.ndarray:
        """The directions, orthonormalised, as (unit, axis)."""
        return _orthonormal(self.name, self.data)

    @property
    def request(self) -> dict[str, Any]:
        return {"method": "file", "rank": self.rank, "file": self.name, "sha256": self.sha256}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"subspace": "file", "rank": self.rank, "directions_file": self.name, "directions_sha256": self.sha256}

    def __str__(self) -> str:
        return f"the {'direction' if self.rank == 1 else f'{self.rank} directions'} in {self.name}"


@dataclass(frozen=True)
class VectorFile(File):
    """The user's own vector, to steer by. It keeps its length."""

    @classmethod
    def of(cls, name: str, data: bytes) -> VectorFile:
        vector = cls(hashlib.sha256(data).hexdigest(), name, data)
        if not vector.values.any():
            raise Refusal(f"The vector in {name} is zero, so it would change nothing.")
        return vector

    @classmethod
    def of_array(cls, values: Any) -> VectorFile:
        return cls.of(*_as_a_file("vector", values))

    @cached_property
    def values(self) -> np.ndarray:
        """As (unit,)."""
        values = np.atleast_1d(_array(self.name, self.data).squeeze())
        if values.ndim != 1 or values.dtype.kind not in "fiu" or not np.isfinite(values).all():
            raise Refusal(f"{self.name} must hold one vector of finite numbers, and has the shape {values.shape}.")
        return values

    @property
    def request(self) -> dict[str, Any]:
        return {"file": self.name, "sha256": self.sha256}

    def __str__(self) -> str:
        return f"the vector in {self.name}"


def _as_a_file(stem: str, values: Any) -> tuple[str, bytes]:
    """The name and the bytes of a .npy file of these values."""
    file = io.BytesIO()
    np.save(file, np.array(values, float))
    return f"{stem}-{hashlib.sha256(file.getvalue()).hexdigest():.8}.npy", file.getvalue()


def _orthonormal(name: str, data: bytes) -> np.ndarray:
    """A file's rows, as orthonormal columns. Refuses rows that cannot be a subspace's directions."""
    rows = np.atleast_2d(_array(name, data))
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "fiu" or not np.isfinite(rows).all():
        raise Refusal(f"{name} must hold finite numbers, with one direction in each row.")
    if len(rows) > rows.shape[1]:
        raise Refusal(
            f"{name} has {len(rows):,} rows of {rows.shape[1]:,} units, and a subspace has no more directions "
            "than units. If it is a dictionary, save only the rows of the features to patch together. If its "
            "directions are its columns, transpose it."
        )
    lengths = np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    columns, upper = np.linalg.qr((rows / np.where(lengths, lengths, 1)).T)
    if (spanned := np.flatnonzero(abs(upper.diagonal()) < 1e-5)).size:
        raise Refusal(f"{name}: row {spanned[0]} (from 0) is zero, or lies in the span of those above. Delete it.")
    return columns * np.sign(upper.diagonal())


def _array(name: str, data: bytes) -> np.ndarray:
    """The one array in a file. Nothing in it is run."""
    import safetensors.numpy

    try:
        if name.lower().endswith(".npy"):
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        arrays = safetensors.numpy.load(data)
    except Exception as error:  # each library raises several types for a damaged file
        raise Refusal(f"{name} cannot be read as an array ({error!s:.100}). Save it again, in float32.") from None
    if len(arrays) != 1:
        raise Refusal(f"{name} holds {len(arrays)} arrays. Save only the directions or the vector, as one.")
    return next(iter(arrays.values()))


class MibConfig(pydantic.BaseModel):
    n_layers: int
    n_heads: int
    parallel_attn_mlp: bool
    d_model: int


class MibEdge(pydantic.BaseModel):
    score: pydantic.FiniteFloat | None = None
    in_graph: bool


class MibCircuit(pydantic.BaseModel):
    """What a circuit's file says. An edge that it leaves out is outside the circuit."""

    cfg: MibConfig
    edges: dict[str, MibEdge]


@dataclass(frozen=True)
class CircuitFile(File):
    """A circuit in the JSON of the Mechanistic Interpretability Benchmark, MIB (Mueller et al. 2025)."""

    @classmethod
    def of(cls, name: str, data: bytes, rules: Rules = TODAY) -> CircuitFile:
        file = cls(hashlib.sha256(data).hexdigest(), name, data)
        if file.content.edges and rules.refuses_unclear_inputs:
            _require_whole_edges(name, data)
        return file

    def require_edges(self, size: int | None) -> None:
        """Refuse a file that marks no edge or, with a size, has scores for fewer."""
        edges = self.content.edges.values()
        if size and (scored := sum(bool(edge.score) for edge in edges)) < size:
            raise Refusal(f"{self.name} has scores other than 0 for {scored:,} edges, so it cannot rank {size:,}.")
        if not size and not any(edge.in_graph for edge in edges):
            raise Refusal(
                f"No edge of {self.name} has in_graph true, so its circuit is empty. Mark those that are in it, "
                "or add --size, to take so many of largest score."
            )

    @cached_property
    def content(self) -> MibCircuit:
        try:
            return MibCircuit.model_validate_json(self.data.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"[{part!r:.40}]" for part in first["loc"])
            raise Refusal(f"{self.name} is not a circuit in MIB's JSON: {where} {first['msg']}.") from None


def _require_whole_edges(name: str, data: bytes) -> None:
    """Refuse a valid file that says more than which edges are in: one that masks neurons, or lists a name twice."""

    def once_each(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in entries).items() if count > 1]:
            raise Refusal(f"{name} lists {repeated[0]!r:.60} twice, and the two may disagree. Keep one.")
        return dict(entries)

    nodes = json.loads(data, object_pairs_hook=once_each).get("nodes")
    for node, entry in nodes.items() if isinstance(nodes, dict) else ():
        mask = entry.get("neurons") if isinstance(entry, dict) else None
        if isinstance(mask, list) and not all(mask):
            raise Refusal(
                f"{name} keeps only some `neurons` of its node {node!r:.40}, and a circuit here is of whole edges. "
                "To run its edges with every neuron, delete each node's `neurons`."
            )
