"""What the kernel is sent, what it remembers between forwards, and what it returns.

At run time these are plain dicts: a class can crash a server on another Python.
A node is an index into a forward's flattened (row, token) grid.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict

import torch

Slot = tuple[int, int]  # (a forward's number, node): the name under which the kernel keeps a state or logits
Point = tuple[int, int]  # (block, index into `COMPONENTS`)
KeysAndValues = list[tuple[torch.Tensor, torch.Tensor]]  # for each block; each tensor is (head, node, unit)


class StatesTerm(TypedDict):
    """Unpatched states that the kernel has kept, one for each token of a write."""

    kind: Literal["states"]
    slots: list[Slot]


class VectorTerm(TypedDict):
    """One vector for all the tokens of a write, or else one for each, as (token, unit)."""

    kind: Literal["vector"]
    vector: torch.Tensor


class ConstantTerm(TypedDict):
    """What a formula is given as it is."""

    kind: Literal["constant"]
    value: float | Callable[..., torch.Tensor] | None


class FormulaTerm(TypedDict):
    """A `Formula`'s arithmetic, with its arguments."""

    kind: Literal["formula"]
    compute: Callable[..., torch.Tensor]
    operands: dict[str, Term]
    mixes_tokens: bool


class FixedColumns(TypedDict):
    kind: Literal["fixed"]
    key: str  # the basis's digest
    columns: torch.Tensor  # (unit, axis)


Term = StatesTerm | VectorTerm | ConstantTerm | FixedColumns | FormulaTerm


class TrainedColumns(TypedDict):
    kind: Literal["trained"]
    key: int  # into `Memory.trained_bases`


class Write(TypedDict):
    """One `Edit`."""

    at: list[int]  # nodes
    head: int
    units: tuple[int, ...]  # or empty, for all
    change: Term
    within: FixedColumns | TrainedColumns | None


class Coder(TypedDict):
    """A `Dictionary`, with its weights under SAELens's names."""

    weights: dict[str, torch.Tensor]
    top_k: int
    is_centred: bool
    subtracts_bias: bool


class Tap(TypedDict):
    """What a forward does at one point."""

    coder: NotRequired[Coder]  # whose features are then the states
    given: list[Write]  # which are made first. What is kept, sent or written there comes after them.
    writes: list[Write]
    keep: list[int]  # nodes whose states later forwards need
    send: list[int]  # nodes whose states go back


class Reads(TypedDict):
    """What a forward takes from the logits."""

    nodes: list[int]
    targets: list[tuple[int, int]]  # (index into nodes, the token scored there)
    leads: list[tuple[int, int]]  # likewise
    likeliest: list[int]  # indices into nodes
    references: list[int]  # likewise, whose distributions are kept for divergences
    divergences: list[tuple[int, Slot]]  # (index into nodes, its reference)
    measures: list[tuple[int, Callable[[torch.Tensor], float]]]
    summaries: list[tuple[int, Slot]]  # (index into nodes, the same node in an unpatched forward)
    surveyed: bool  # the last four of `SURVEYED` are wanted, at every node
    normalised: bool  # if not, only differences between targets are used


Heads = tuple[int, int]  # the ends of a slice


class PatternTap(TypedDict):
    """What a forward does with one block's attention. A column is one of its keys: a row's context, then its tokens."""

    knockouts: list[tuple[int, Heads, list[int]]]  # (node, heads, the columns that they may not attend to)
    swaps: list[
        tuple[int, Heads, list[int], Slot]
    ]  # (node, heads, the columns that get a kept pattern's weights, that)
    keep: list[tuple[int, list[int]]]  # (node, the column of each token up to it)
    sums: list[tuple[int, Heads, list[int]]]  # (node, heads, the columns whose weights are summed)
    send: list[tuple[int, int, list[int]]]  # (node, head, the columns whose weights go back)


class Attribution(TypedDict):
    """One `Direct`. The states that it needs are kept."""

    node: int
    tokens: tuple[int, int]
    senders: list[tuple[int, int, Heads]]  # each after its point


class Forward(TypedDict):
    number: int
    inputs: dict[str, torch.Tensor]  # the model's arguments
    taps: dict[Point, Tap]
    reads: Reads
    patterns: dict[int, PatternTap]  # by block
    lenses: list[tuple[int, int, int, int | None]]  # (block, node, token, rival), whose states are kept
    attributions: list[Attribution]


class Prefix(TypedDict):
    """With a literal forward: the prompt, over which the logits of its candidates must agree."""

    length: int
    first: bool  # this is the first candidate's forward, with which the others are compared


class Branching(TypedDict):
    """With a tree's forward: what it sees of earlier ones, and what it leaves for later ones."""

    visible: dict[str, torch.Tensor]  # layer type -> (row, 1, token, context + token)
    context: torch.Tensor  # (row, ancestor): indices into the keys and values so far
    resumes: int | None  # the last block that it skips, taking the unpatched output instead
    origins: list[int] | None  # the nodes of that output, if the forward that holds it has another shape
    holds: list[int]  # blocks whose whole output later forwards resume from
    extends: bool  # later forwards attend to its keys and values
    stem: tuple[int, ...]  # set on the forward that jobs with these leading tokens can share


class Memory(TypedDict):
    """What the kernel carries from one forward of a plan to the next. It stays where the model runs."""

    gradients: bool  # whether the forwards record them
    states: dict[Point, dict[Slot, torch.Tensor]]  # unpatched, each (head, unit)
    unpatched_logits: dict[Slot, torch.Tensor]  # with which summaries compare patched ones
    references: dict[Slot, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]  # see `logit_kernel._divergences`
    patterns: dict[tuple[int, Slot], torch.Tensor]  # unpatched, by block and node, each (head, token up to that node)
    values: torch.Tensor  # of the block whose patterns are being swapped, as (row, column, head, unit)
    # The literal engine's:
    prefix_logits: torch.Tensor | None  # over the prompt, in its first candidate's forward
    # The tree's:
    past: KeysAndValues
    held: dict[int, torch.Tensor]  # unpatched outputs, by block, as (row, token, unit), to resume from
    trim_from: float  # the number of tokens from which a forward trims its last MLP
    # Training's:
    trained_bases: dict[int, torch.Tensor]  # each (unit, axis)
    # Screening's. If it is not None, each write is made only by a share of 0, whose gradient estimates its effect.
    shares: dict[tuple[int, Point], torch.Tensor] | None  # by the forward's number and the point: (node, head, 1)
    by_unit: list[Point]  # if there are any, only these points have shares, and one for each unit


class Result(TypedDict):
    """What one forward returns."""

    logp: list[float]  # for each of `Reads.targets`; mere logits, unless `Reads.normalised`
    leads: list[float]  # this and the next three have a value for each entry of that name in `Reads`
    likeliest: list[tuple[int, float, float]]
    divergences: list[float]
    measures: list[float]
    summaries: list[tuple]  # the fields of a `Summary`, for each of `Reads.summaries`
    surveys: list[list[float]]  # for each of `Reads.nodes`
    states: dict[Point, torch.Tensor]  # (node of `Tap.send`, head, unit)
    attention: dict[int, list[list[float]]]  # by block, for each of `PatternTap.sums`
    patterns: dict[int, list[list[float]]]  # and of `PatternTap.send`
    lenses: list[tuple[float, int, float, float]]  # the margin, and then the likeliest token as `likeliest` has it
    direct: list[list[list[float]]]
    norms: dict[Point, list[float]]  # of the change that each write made
    prefix_error: float


class Place(TypedDict):
    """Where a model has the states of one point.

    That side of the module is `groups` runs of equal length. Units `start` to `stop` of each run are ours: all of them,
    unless one projection gives the queries, keys and values together.
    """

    module: str
    side: Literal["input", "output"]
    heads: int  # side by side in our units
    groups: int
    start: int
    stop: int | None


class Layout(TypedDict):
    """What a kernel knows of a model. Modules are named by their paths."""

    decoder: str
    blocks: str
    head: str  # the output head
    places: dict[Point, Place]  # every point that the model has
    attention: str  # within a block. This and the next are empty for a model with no row in `ARCHITECTURES`.
    mlp: str
    heads: int
    wiring: NotRequired[Wiring]  # if it has a graph
    embeds_first: bool  # it embeds the tokens before it calls its decoder, as a multimodal model does
    tuples: bool  # a block's output is the first of a tuple
    mask_by_type: bool  # it takes a mask for each type of block
    window_is_built_in: bool
    skippable: int  # how many blocks a patched pass may skip
    trim: bool  # the last MLP may run only where a score is read
    head_is_last: bool  # nothing scales or caps the head's output
    final_norm: str  # or empty, if anything else lies between the last block and the head
    logit_scale: float  # by which the head's output is multiplied
    # `Engine.call` adds these:
    dtype: NotRequired[str]
    reads_weights: NotRequired[bool]  # the kernel may multiply by parts of a weight, in place of calling its module
    rounds_alike: NotRequired[bool]  # patched forwards must round as the unpatched one does
    token_classes: NotRequired[torch.Tensor]  # for surveys: see `Checkpoint.token_classes`
    linear: NotRequired[Callable[..., torch.Tensor]]  # a faster product


class Wiring(TypedDict):
    """How every block adds to the residual stream. Each text is a path within a block, or empty if there is none."""

    attention_norm: str
    mlp_norm: str  # in a parallel block it may be the attention's
    mlp_entry: str  # the module that takes the MLP's input
    after_attention: str  # a norm of the attention's output
    after_mlp: str
    multiplier: float  # of both outputs
    is_parallel: bool
    mixes_heads: bool  # a norm of the queries or keys spans all the heads
    transposed: bool  # its weights are (input, output)


class Rewiring(TypedDict):
    """With a forward on the graph, which is one row: which nodes' receivers get what."""

    branching: Branching
    live: list[int]  # nodes at which a sender has another value: its donor's, or what a write makes of it
    donors: list[int]  # for each of those, the node that has the donor's values, or else itself
    outside: torch.Tensor | None  # (circuit, receiver, sender): how much of that other value each edge carries
    circuit_of: list[int]  # for each of `live`, which are the row's last nodes
    skips: bool  # it may leave alone the receivers that no such edge reaches
    # For a block whose MLP need not run at every node: those where it does, and which of them each node takes.
    mlp_nodes: dict[int, tuple[list[int], list[int]]]


class Attributing(TypedDict):
    """With a forward whose gradients score the edges. Its `live` nodes are the first prompts'. It has no `outside`."""

    rewiring: Rewiring
    nodes: list[int]  # every node from the first difference on, at any point between two prompts
    origins: list[int]  # for each of those, the index into `live` of the same token in its first prompt
    toward_donor: list[float]  # and how far its input is moved toward the second prompt's
    margin: list[tuple[float, list[list[int]]]]  # weighted sets, whose members are indices into the targets
    of_probabilities: bool  # the margin sums those sets' probabilities, in place of their logs
    divergences: list[float]  # or else it sums the forward's `Reads.divergences`, by these weights
