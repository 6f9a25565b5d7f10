"""What the kernel is sent. At run time these are plain dicts: a class can crash a server on another Python.

A node is an index into a forward's flattened (row, token) grid.
"""

from __future__ import annotations

from typing import TypedDict

import torch

Slot = tuple[int, int]  # (a forward's number, node): the name under which the kernel keeps a state or logits
Point = tuple[int, int]  # (block, index into `job.COMPONENTS`)


class Write(TypedDict):
    """One `job.Edit`."""

    at: list[int]
    head: int
    donor: list[Slot]
    toward: list[Slot] | torch.Tensor | None  # a control's other state, or its direction
    basis: torch.Tensor | int | None  # (unit, axis), or the number of one that is being trained


class Tap(TypedDict):
    """What a forward does at one point."""

    writes: list[Write]
    keep: list[int]  # nodes whose states later forwards need
    send: list[int]  # nodes whose states go back


class Reads(TypedDict):
    """What a forward takes from the logits."""

    nodes: list[int]
    targets: list[tuple[int, int]]  # (index into nodes, the token scored there)
    summaries: list[tuple[int, Slot]]  # (index into nodes, its unpatched twin)
    surveyed: bool  # the last four of `job.SURVEYED` are wanted, at every node
    normalised: bool  # if not, only differences between targets are used


class Forward(TypedDict):
    number: int
    inputs: dict[str, torch.Tensor]  # the model's own arguments
    taps: dict[Point, Tap]
    reads: Reads


class Prefix(TypedDict):
    """With a literal forward: the prompt, over which the logits of its candidates must agree."""

    length: int
    first: bool


class Branching(TypedDict):
    """With a tree's forward: what it sees of earlier ones, and what it leaves for later ones."""

    visible: dict[str, torch.Tensor]  # layer type -> (row, 1, token, context + token)
    context: torch.Tensor  # (row, ancestor): indices into the keys and values so far
    resumes: int | None  # the last block that it skips, taking the unpatched output instead
    origins: list[int] | None  # the nodes of that output, if the forward that holds it has another shape
    holds: list[int]  # blocks whose whole output later forwards resume from
    extends: bool  # later forwards attend to its keys and values
    stem: tuple[int, ...]  # set on the forward that jobs with these leading tokens can share
