"""Refuse what has no meaning together: an edit, a subspace or a hypothesis that a table or a test cannot serve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.effects import CONDITIONS
from patchstudy.analysis.pairs.hypotheses import BASELINE
from patchstudy.analysis.stamps import EDITS
from patchstudy.analysis.stats.hypotheses import OF_CIRCUITS, SHARES

from ..errors import Refusal, refuse_any
from ..inputs.subspace import Directions
from ..measure.sites import NamedSite
from . import orientation
from .design import Design
from .intervention import SWAP, Intervention
from .settings import Hypothesis

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_of_table(design: Design, test: Intervention) -> None:
    """Refuse an edit or a subspace that needs what the table lacks."""
    subspace = test.fitted_subspace
    if test.circuit:
        require_a_source(design)
    if design.conditions != CONDITIONS:
        if test.edit in (SWAP, "steer"):
            raise Refusal(
                f"The table has no source, so {EDITS[test.edit]} has no donor. Use --edit zero or --edit mean."
            )
        if subspace:
            raise Refusal(
                "The table has no source, so there is no difference to fit. Give --subspace a file of directions."
            )
    if subspace and subspace.method == "mean" and not subspace.fit_on and test.edit == "steer":
        raise Refusal(
            "Steering already moves along the mean difference, so that subspace changes nothing. Leave it out."
        )
    require_one_way_round(design, test)
    if subspace and subspace.method == "das":
        has_sets = any(len(each.members + each.ids) > 1 for pair in design.pairs for each in pair.answers.values())
        if has_sets or design.candidates != CONDITIONS:
            has = "sets of answers" if has_sets else "one answer for both prompts"
            raise Refusal(f"DAS teaches the donor's own answer, and this table has {has}. Use --subspace mean.")


def require_one_way_round(design: Design, test: Intervention) -> None:
    """Refuse steering, or a mean direction, in pairs that may cancel each other."""
    if test.uses_mean_difference and design.rules.orients_pairs and (doubt := orientation.doubt(design)):
        raise Refusal(
            f"Steering and a mean subspace take the mean of source less base, and these pairs may cancel: {doubt}. "
            "Add a column base_type that says what each base is, such as singular or plural, with the same two names "
            "in every construction. If all stand the same way round, give all the same one."
        )


def require_a_source(design: Design) -> None:
    if design.conditions != CONDITIONS:
        raise Refusal("The table has no source, so the edges outside a circuit have nothing to carry. Add one.")


def _require_paths(test: Intervention, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse receivers that the model lacks or that no site feeds, and sites that are no senders."""
    graph = checkpoint.graph
    if others := [site for site in sites if site.place.component not in ("head", "mlp")]:
        raise Refusal(
            f"--to confines an edit of heads or MLPs, and {others[0]} is neither. A map needs --component head or mlp."
        )
    for name, receiver in zip(test.to, test.receivers, strict=True):
        if receiver.layer >= graph.blocks or receiver.head >= graph.heads:
            raise Refusal(
                f"--to {name}: {checkpoint.source.location} has {graph.blocks} blocks of {graph.heads} heads, from 0."
            )
        if not any(graph.feeds(site.place, receiver) for site in sites):
            raise Refusal(f"--to {name}: no site comes before that receiver, so nothing could reach it.")


def require_of_model(test: Intervention, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse a site that the model lacks, or whose states are not as wide as the user's directions."""
    for site in sites:
        site.require_in(checkpoint)
        if isinstance(test.subspace, Directions) and len(test.subspace.columns) != checkpoint.width(site.place):
            raise Refusal(
                f"The directions in {test.subspace.name} have {len(test.subspace.columns)} units, and the state at "
                f"{site} has {checkpoint.width(site.place)}. Give directions for this model and component, in rows."
            )
    if test.to:
        _require_paths(test, sites, checkpoint)


def require_of_hypotheses(design: Design) -> None:
    """Refuse a confirmation whose tests cannot give what a hypothesis is about."""
    problems = []
    for name, hypothesis in design.study.hypotheses.items():
        problems += [f"hypotheses.{name} {problem}" for problem in _problems(design, hypothesis)]
    refuse_any("These hypotheses cannot be tested, so no confirmation family was scored:", problems)


def _problems(design: Design, hypothesis: Hypothesis) -> Iterator[str]:
    if hypothesis.estimate == BASELINE:
        if hypothesis.condition != "both" and design.candidates != CONDITIONS:
            yield "has a condition, but with one answer the margin is between the two prompts"
        elif hypothesis.condition not in ("both", *design.conditions):
            yield "is about the source, which the table lacks"
        return
    names = [hypothesis.test or next(iter(design.tests)), *filter(None, [hypothesis.minus])]
    tests = [design.tests[name] for name in names]
    is_of_circuits = hypothesis.estimate in OF_CIRCUITS
    if any(bool(test.circuit) != is_of_circuits for test in tests):
        # A circuit may take the place of a study's sites. Hypotheses about those are then reported as not tested.
        if is_of_circuits or design.planned[names[0]].circuit or names[0]:
            which = "only a circuit has" if is_of_circuits else "a circuit does not have"
            yield f"is about {hypothesis.estimate}, which {which}"
        return
    if hypothesis.estimate == "selectivity" and not all(test.subspace for test in tests):
        yield "is about selectivity, which needs a subspace"
    if hypothesis.estimate in SHARES:
        are_of_margin = [test.is_share_of_margin for test in tests]
        if design.conditions != CONDITIONS and not all(are_of_margin):
            yield "is about a share, which needs a source"
        if design.candidates != CONDITIONS and len(design.directions) == 1 and any(are_of_margin):
            yield "is about an ablation's share of the pair's margin, which needs both prompts ablated"
        if (design.weights().sel(contrast=hypothesis.contrast) < 0).any():
            yield "is about a share, and its contrast is a difference between constructions"
    steering = [test for test in tests if test.doses]
    if hypothesis.dose is not None and not steering:
        yield "has a dose, but is not about steering"
    for test in steering:
        doses = ", ".join(f"{dose:g}" for dose in test.doses)
        if hypothesis.dose not in test.doses and (hypothesis.dose is not None or len(test.doses) > 1):
            yield f"needs a dose: choose from {doses}"
        elif hypothesis.dose == 0:
            yield "is about a dose of 0, which changes nothing"
