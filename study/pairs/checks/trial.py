"""Try the user's functions before any family is scored, so that a fault in one spends nothing.

The model runs on one development pair. Every other pair lends only its row, or the lengths of its spans.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.spec.code import Code
from patchstudy.analysis.spec.edits import OwnEdit
from patchstudy.analysis.spec.outcomes import OwnOutcome
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.functions import Function
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Capture, Measure, Read
from patchstudy.traces.job.scores import Score

from ...measure import code
from .. import prompts
from ..design import Design
from ..passes import readings
from ..passes.editor import OTHER
from ..prompts import Item
from ..table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine


def of_patch(design: Design, patch: Patch, sites: Sequence[NamedSite], pairs: Sequence[Pair], engine: Engine) -> None:
    """Try the functions of a patch at these sites, and those of its given edits, for each of these pairs."""
    items = prompts.build(design, pairs, engine.checkpoint)
    [first] = prompts.build(design, (design.side("development") or list(pairs))[:1], engine.checkpoint)
    try:
        if isinstance(patch.outcome, OwnOutcome):
            _outcome(patch.outcome, first, items, design.recipients, engine)
        for each, at in [(patch, sites), *((given, given.named_sites) for given in patch.given)]:
            if isinstance(each.edit, OwnEdit):
                _edit(each.edit.code, at, first, items, engine)
    except code.FunctionFailed as failure:
        raise code.FunctionFailed(f"{failure} That was a trial, so no family was scored.") from failure.__cause__


def _score(item: Item, reads: tuple[Read, ...], engine: Engine, condition: str = "base") -> Score:
    [[score]] = engine.score([Job((Query(item.tokens[condition].prompt, reads),))], "literal")
    return score


def _outcome(outcome: OwnOutcome, first: Item, items: list[Item], recipients: list[str], engine: Engine) -> None:
    kept = []

    def keep(logp: Any) -> float:
        kept.append(logp)
        return 0

    _score(first, (Measure(Function("trial", keep)),), engine, recipients[0])
    [logp] = kept
    function = readings.function_of(outcome, first, recipients[0]).call
    _require_repeatable(outcome.code, lambda: function(logp.clone()))
    for item in items:
        for recipient in recipients:
            with suppress(code.NotFinite):  # which may come of these being another prompt's log probabilities
                readings.function_of(outcome, item, recipient).call(logp.clone())


def _edit(own: Code, sites: Sequence[NamedSite], first: Item, items: list[Item], engine: Engine) -> None:
    import torch

    by_width = {engine.checkpoint.width(site.place): site.place for site in sites}
    every_token = tuple(range(len(first.tokens["base"].prompt.tokens)))
    captures = tuple(Capture(replace(place, at=every_token)) for place in by_width.values())
    device = engine.numerics.device.split(",")[0]
    shapes: dict[tuple[int, int], str] = {}  # the lengths of a span and of any donor's, with a pair that has them
    for region in dict.fromkeys(site.region for site in sites):
        for item in (each for each in items if each.has_region(region)):
            for condition, tokens in item.tokens.items():
                donor = None if tokens.is_onward(region) else item.tokens.get(OTHER[condition])
                lengths = len(tokens.at(region)), len(donor.at(region)) if donor else 0
                shapes.setdefault(lengths, f"the {condition} of {item.pair.name}")
    for captured in _score(first, captures, engine).states.values():
        states = torch.from_numpy(captured[::-1].copy()).to(device)
        for (length, of_donor), where in shapes.items():
            state = states[torch.arange(length) % len(states)]
            donor_state = states[(torch.arange(of_donor) + 1) % len(states)] if of_donor else None
            function = code.edit(own, "trial", where).call
            with suppress(code.NotFinite):  # these are not that pair's own states
                _require_repeatable(own, lambda: function(state, donor_state).tolist())  # noqa: B023


def _require_repeatable(own: Code, call: Callable[[], object]) -> None:
    if call() != call():
        raise code.FunctionFailed(
            f"Your function {own.function} gave two results for the same arguments, so its scores could be neither "
            "checked nor repeated. Seed any randomness inside it."
        )
