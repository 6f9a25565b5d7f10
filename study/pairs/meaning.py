"""Refuse what has no meaning together: an edit, a subspace or a hypothesis that a table or a test cannot serve."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.effects import CONDITIONS
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.hypothesis import BASELINE, OF_CIRCUITS, SHARES, Hypothesis
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Circuit, Patch, Test

from ..errors import Refusal, refuse_any
from ..measure.sites import require_site
from . import orientation
from .circuits import finding
from .design import Design, regions_of
from .table.marks import PROMPT
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_confirmable(design: Design) -> None:
    """Refuse a new study that `confirm` would refuse as it stands, as far as that can be told without a model."""
    for test in design.planned.values():
        if isinstance(test, Circuit) and not test.file:
            finding.require_float32(design.precision)
        if isinstance(test, Patch):
            require_regions(test.regions, design.side("confirmation") or design.pairs)
            require_one_way_round(design, test)
        if test.is_named:
            require_of_table(design, test)
    if design.study.hypotheses or design.derivation:  # any other small table may be meant only for exploring
        require_two_families(design)

    def is_left_open(hypothesis: Hypothesis) -> bool:
        """Whether it waits for flags: `confirm` may name sites if the study does not, or else a circuit for them."""
        test = design.patches.get("")
        if test is None or hypothesis.estimate == BASELINE:
            return False
        return not test.is_named or hypothesis.estimate in OF_CIRCUITS

    require_of_hypotheses(design, [name for name, each in design.study.hypotheses.items() if not is_left_open(each)])


def require_two_families(design: Design) -> None:
    """Refuse a design that holds back too few families for an interval."""
    pairs = design.side("confirmation")
    if design.count(pairs) > 1:
        return
    need = "A confirmation needs two confirmation families or more, for its interval."
    if design.derivation:
        raise Refusal(
            f"{need} The file has no families, so they were derived: {design.derivation} are one family. That leaves "
            f"{design.count(design.pairs)} among its {len(design.pairs)} pairs. To group them yourself, add a `family` "
            "column or, in JSON, a `family` key."
        )
    shared = " Families that share a pair count as one." if len(design.families(pairs)) > 1 else ""
    raise Refusal(f"{need}{shared} Add families.")


def require_regions(regions: Sequence[str], pairs: list[Pair]) -> None:
    """Refuse a region that no pair marks. A faulty row may be the one that marks it, and is refused later."""
    known = list(dict.fromkeys([*regions_of(pairs), PROMPT]))
    named = [
        re.sub(r"\.(first|all)\Z", "", region) for region in regions if not re.fullmatch("-[1-9][0-9]{0,3}", region)
    ]
    unknown = [name for name in dict.fromkeys(named) if name not in known]
    if unknown and not any(pair.fault for pair in pairs):
        raise Refusal(f"{', '.join(unknown)}: not a region of these pairs. Choose from: {', '.join(known)}.")


def require_of_table(design: Design, test: Test) -> None:
    """Refuse a circuit, an edit or a subspace that needs what the table lacks."""
    if isinstance(test, Circuit):
        require_a_source(design)
        return
    subspace = test.fitted_subspace
    if design.conditions != CONDITIONS:
        if test.edit.needs_source:
            raise Refusal(f"The table has no source, so {test.edit.noun} has no donor. Use --edit zero or --edit mean.")
        if subspace:
            raise Refusal(
                "The table has no source, so there is no difference to fit. Give --subspace a file of directions."
            )
    if subspace and subspace.method == "mean" and not subspace.fit_on and test.edit == edits.STEER:
        raise Refusal(
            "Steering already moves along the mean difference, so that subspace changes nothing. Leave it out."
        )
    require_one_way_round(design, test)
    if subspace and subspace.method == "das":
        has_sets = any(len(each.members + each.ids) > 1 for pair in design.pairs for each in pair.answers.values())
        if has_sets or design.candidates != CONDITIONS:
            has = "sets of answers" if has_sets else "one answer for both prompts"
            raise Refusal(f"DAS teaches the donor's own answer, and this table has {has}. Use --subspace mean.")


def require_one_way_round(design: Design, test: Patch) -> None:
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


def _require_paths(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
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


def require_of_model(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse a site that the model lacks, or whose states are not as wide as the user's directions."""
    for site in sites:
        require_site(site, checkpoint)
        if isinstance(test.subspace, Directions) and len(test.subspace.columns) != checkpoint.width(site.place):
            raise Refusal(
                f"The directions in {test.subspace.name} have {len(test.subspace.columns)} units, and the state at "
                f"{site} has {checkpoint.width(site.place)}. Give directions for this model and component, in rows."
            )
    if test.to:
        _require_paths(test, sites, checkpoint)


def require_of_hypotheses(design: Design, names: Iterable[str]) -> None:
    """Refuse a design whose tests cannot give what one of these hypotheses is about."""
    problems = []
    for name in names:
        problems += [f"hypotheses.{name} {problem}" for problem in _problems(design, design.study.hypotheses[name])]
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
    if any(isinstance(test, Circuit) != is_of_circuits for test in tests):
        # A circuit may take the place of a study's sites. Hypotheses about those are then reported as not tested.
        if is_of_circuits or isinstance(design.planned[names[0]], Circuit) or names[0]:
            which = "only a circuit has" if is_of_circuits else "a circuit does not have"
            yield f"is about {hypothesis.estimate}, which {which}"
        return
    patches = [test for test in tests if isinstance(test, Patch)]
    if hypothesis.estimate == "selectivity" and not all(patch.subspace for patch in patches):
        yield "is about selectivity, which needs a subspace"
    if hypothesis.estimate in SHARES:
        are_of_margin = [design.is_share_of_margin(test) for test in tests]
        if design.conditions != CONDITIONS and not all(are_of_margin):
            yield "is about a share, which needs a source"
        if design.candidates != CONDITIONS and len(design.directions) == 1 and any(are_of_margin):
            yield "is about an ablation's share of the pair's margin, which needs both prompts ablated"
        if (design.weights().sel(contrast=hypothesis.contrast) < 0).any():
            yield "is about a share, and its contrast is a difference between constructions"
    steering = [patch for patch in patches if patch.dose]
    if hypothesis.dose is not None and not steering:
        yield "has a dose, but is not about steering"
    for test in steering:
        doses = ", ".join(f"{dose:g}" for dose in test.dose)
        if hypothesis.dose not in test.dose and (hypothesis.dose is not None or len(test.dose) > 1):
            yield f"needs a dose: choose from {doses}"
        elif hypothesis.dose == 0:
            yield "is about a dose of 0, which changes nothing"
