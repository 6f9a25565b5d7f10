"""A loaded model, local or remote, that scores jobs by either method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from . import graph_kernel, kernel, memory, probe_kernel
from .errors import EngineError
from .job.prompts import Prompt
from .job.queries import Job, Query
from .job.reads import Survey
from .job.scores import Score
from .job.sites import PROJECTED
from .models.checkpoint import Checkpoint
from .plans import dictionaries, graph, literal, tree
from .plans.plan import Plan, Step

if TYPE_CHECKING:
    from .backends.local import Local
    from .backends.remote import Remote

# As a share of what a token does to its own position's scores. Routed experts reach 1e-5 by rounding.
PROBE_LIMIT, REDUCED_PROBE_LIMIT = 1e-3, 0.1


@dataclass(frozen=True)
class Numerics:
    """How a model computes, as observed where the model runs."""

    dtype: str
    eager_attention: bool
    true_float32: bool  # it runs in float32, and its matrix products keep more bits than TF32 does
    float32_head: bool  # its output head does, whatever the blocks do
    swapped_kernels: list[str] | None  # the layers that run other code than their own; None in a server's sandbox
    device: str  # or several, if its blocks are spread
    commit: str | None  # what the requested hub revision means in that machine's cache
    takes_positions: bool  # false for recurrent and ALiBi models, where a gap simply closes
    one_stream: bool  # a block gives one state for each token
    future_effect: float  # of later tokens on earlier scores
    input_effect: float  # of our positions and mask, against the model's own forward


class Engine:
    def __init__(self, checkpoint: Checkpoint, backend: Local | Remote) -> None:
        """Probes the model, and refuses one that does not behave as a causal language model."""
        self.checkpoint = checkpoint
        self.backend = backend
        # A server's copy of GPT-Neo cannot be made to obey a tree's masks.
        self.runs_as_tree = checkpoint.runs_as_tree and not (
            backend.is_remote and checkpoint.layout["window_is_built_in"]
        )
        name = checkpoint.source.location
        tokens = [1 + index * (checkpoint.vocabulary - 2) // 16 for index in range(1, 13)]
        hub_id = name if checkpoint.source.commit else None
        self.numerics = Numerics(
            **backend.call(probe_kernel.observe, checkpoint.layout, tokens, hub_id, backend.revision)
        )
        self.probe_limit = PROBE_LIMIT if self.numerics.true_float32 else REDUCED_PROBE_LIMIT
        if self.numerics.future_effect > self.probe_limit:
            raise EngineError(
                f"{name} is not causal: a later token moves its earlier scores, so they are not next-word "
                "probabilities. Use a causal model, such as GPT-2 or Pythia."
            )
        if self.numerics.input_effect > self.probe_limit:
            raise EngineError(
                f"{name} gives other scores with patchstudy's position ids and mask than by itself, "
                "as when it counts positions from elsewhere than 0. Use another model."
            )

    def score(self, jobs: Sequence[Job], method: str, float64: bool = False) -> list[list[Score]]:
        """Score jobs together. `method` is "tree" or "literal"."""
        limits = self.checkpoint.limits
        queries = [query for job in jobs for query in job.queries]
        self._require_sites(queries)
        for query in queries if limits.longest else ():
            limits.require_one_rotation(query)
        is_limited = method == "tree" and limits.apply
        if is_limited or any(query.is_on_graph for query in queries):
            found = self._score_in_parts(jobs, method, float64)
            return [[found[query] for query in job.queries] for job in jobs]
        return self._run([(job, self.plan(job, method)) for job in jobs], method, float64)

    def plan(self, job: Job, method: str) -> Plan:
        checkpoint = self.checkpoint
        if method == "literal":
            return literal.plan(job, checkpoint.width)
        tokens = dictionaries.tokens_that_fit(job.dictionaries, self.pass_tokens)
        return tree.plan(job, checkpoint.width, checkpoint.windows, not self._is_spread_on_server, tokens)

    @property
    def pass_tokens(self) -> int:
        """How many tokens go into one pass of a packed job."""
        return tree.PACKED_TOKENS_ON_A_GPU if "cuda" in self.numerics.device else tree.PACKED_TOKENS

    def jobs_that_fit(self, job: Job, room: int, most: int) -> int:
        """How many jobs like this one a tree can hold in `room` bytes: at least 1, and at most `most`."""
        itemsize = 4 if self.numerics.dtype == "float32" else 2
        if any(query.is_on_graph for query in job.queries):  # whose rows are as long as they can be already
            return 1
        if most == 1 or job.dictionaries:  # whose activations are far wider than any state
            return 1
        return memory.jobs_that_fit(self.plan(job, "tree"), self.checkpoint, itemsize, room, most)

    def _score_in_parts(self, jobs: Sequence[Job], method: str, float64: bool) -> dict[Query, Score]:
        """Score paths and circuits on the graph, what fits a tree in narrow enough ones, and the rest literally."""
        limits = self.checkpoint.limits
        on_graph, others = _split(jobs, lambda query: query.is_on_graph)
        fitting, others = _split(others, lambda query: method == "tree" and limits.fits_a_tree(query))
        found = self._score_on_graph(on_graph, method, float64) if on_graph else {}
        planned = {
            "tree": [part for job in fitting for part in limits.narrowed(job, partial(self.plan, method="tree"))],
            "literal": [(job, self.plan(job, "literal")) for job in others],
        }
        for way, parts in planned.items():
            for (part, _), scores in zip(parts, self._run(parts, way, float64) if parts else [], strict=True):
                found.update(zip(part.queries, scores, strict=True))
        return found

    def _score_on_graph(self, jobs: Sequence[Job], method: str, float64: bool) -> dict[Query, Score]:
        """Score paths and circuits.

        By the literal method each has a forward to itself, in which the model's own modules do all the products.
        """
        checkpoint = self.checkpoint
        tokens = self.row_tokens([query.prompt for job in jobs for query in job.queries])
        planner = graph.Planner(
            checkpoint.graph, checkpoint.width, checkpoint.windows, tokens if method == "tree" else 0
        )
        plans = [planner.plan(job) for job in jobs]
        self.require_narrow([step for plan in plans for step in plan.steps])
        messages = [plan.message() for plan in plans]
        results = self.call("literal" if float64 else method, graph_kernel.run_graph, messages, float64=float64)
        found: dict[Query, Score] = {}
        for job, plan, result in zip(jobs, plans, results, strict=True):
            found.update(zip(job.queries, plan.scores(result), strict=True))
        return found

    def row_tokens(self, prompts: Sequence[Prompt]) -> int:
        """How many tokens a forward on the graph may have. Refuses if these prompts cannot run on it here."""
        checkpoint, name = self.checkpoint, self.checkpoint.source.location
        if not self.runs_as_tree or self._is_spread_on_server:
            raise EngineError(f"This server cannot run paths or circuits in {name}. Add --local.")
        longest = checkpoint.limits.longest
        if longest and any(len(prompt.tokens) >= longest for prompt in prompts):
            raise EngineError(f"In {name}, paths and circuits need prompts of under {longest:,} tokens. Shorten them.")
        return min(filter(None, [memory.row_tokens(checkpoint), checkpoint.limits.widest, checkpoint.context]))

    def require_narrow(self, steps: Sequence[Step]) -> None:
        """Refuse a forward on the graph whose one query is too long for this model to hold in a row."""
        widest = self.checkpoint.limits.widest
        if widest and any(step.forward["inputs"]["input_ids"].shape[1] > widest for step in steps):
            raise EngineError(f"These prompts are too long for paths or circuits in {self.checkpoint.source.location}.")

    def _run(self, planned: Sequence[tuple[Job, Plan]], method: str, float64: bool) -> list[list[Score]]:
        """Run planned jobs in one call to the backend."""
        queries = [query for job, _ in planned for query in job.queries]
        settings: dict[str, Any] = {"rounds_alike": any(query.must_round_alike for query in queries)}
        if any(isinstance(read, Survey) for query in queries for read in query.reads):
            settings["token_classes"] = self.checkpoint.token_classes
        messages = [plan.message() for _, plan in planned]
        if method == "tree":
            stems = {} if float64 else self.backend.stems
            results = self.call(method, kernel.run_tree, messages, stems, float64=float64, **settings)
        else:
            results = self.call(method, kernel.run_literal, messages, float64=float64, **settings)
        return [plan.scores(result) for (_, plan), result in zip(planned, results, strict=True)]

    def call(self, method: str, function: Any, *arguments: Any, float64: bool = False, **settings: Any) -> Any:
        """Run a kernel's function on the model, its `Layout` with these settings, and the arguments.

        The tree takes shortcuts; the literal engine runs the model as it is.
        """
        backend, layout = self.backend, self.checkpoint.layout
        settings |= {
            "dtype": "float64" if float64 else self.numerics.dtype,
            "reads_weights": method == "tree" and backend.holds_weights,
            "trim": layout["trim"] and not self._is_spread_on_server,
        }
        if float64:
            with backend.in_float64():
                return backend.call(function, layout | settings, *arguments)
        with backend.with_shortcuts() if method == "tree" else nullcontext({}) as faster:
            return backend.call(function, layout | settings | faster, *arguments)

    @property
    def _is_spread_on_server(self) -> bool:
        """Whether the model lies on several of a server's cards.

        A server's sandbox puts all that we send on its first card, where a later block cannot use it.
        """
        return self.backend.is_remote and "," in self.numerics.device

    def _require_sites(self, queries: Sequence[Query]) -> None:
        """Refuse queries whose sites this model does not have, or that cannot be patched where it runs."""
        if not self.numerics.one_stream and any(query.sites for query in queries):
            raise EngineError(
                f"The blocks of {self.checkpoint.source.location} do not give one state for each token, so it has no "
                "site to patch. A gate and surprisal work; for patches, use another model."
            )
        if self._is_spread_on_server:
            components = {edit.site.component for query in queries for edit in (*query.prompt.given, *query.edits)}
            if components & {"attention", "pattern", "mlp", "attention.feature", "mlp.feature", *PROJECTED}:
                raise EngineError(
                    "NDIF cannot patch an attention, its pattern, its q, k or v, or an MLP in a model on several "
                    "cards. Patch heads or blocks, or run the model locally."
                )


def _split(jobs: Sequence[Job], test: Callable[[Query], bool]) -> tuple[list[Job], list[Job]]:
    """The jobs with only their queries that pass a test, and with only the others. No job is left empty."""
    passing = [replace(job, queries=tuple(filter(test, job.queries))) for job in jobs]
    failing = [replace(job, queries=tuple(filterfalse(test, job.queries))) for job in jobs]
    return [job for job in passing if job.queries], [job for job in failing if job.queries]
