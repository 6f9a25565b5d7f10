"""Refuse what has no meaning together: an edit, a subspace or a hypothesis that a table or a test cannot serve."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.tasks import CONDITIONS
from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.outcomes import Reading
from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.sites import BOS, EVERYWHERE, NamedSite
from patchstudy.analysis.spec.tests import Circuit, Patch
from patchstudy.traces.job.sites import BY_HEAD

from ...errors import Refusal
from ...measure.sites import require_site
from .. import orientation
from ..design import Design, regions_of
from ..passes import patterns
from ..table.marks import PROMPT
from ..table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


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
        re.sub(r"\.(first|all)\Z", "", region)
        for region in regions
        if not re.fullmatch(f"-[1-9][0-9]{{0,3}}|{EVERYWHERE}", region)
    ]
    unknown = [name for name in dict.fromkeys(named) if name not in known]
    if unknown and not any(pair.fault for pair in pairs):
        choices = ", ".join(dict.fromkeys([*known, EVERYWHERE]))
        raise Refusal(f"{', '.join(unknown)}: not a region of these pairs. Choose from: {choices}.")


def require_keys(design: Design, keys: str) -> None:
    """Refuse keys that are no region of the table."""
    if keys == EVERYWHERE and keys not in design.marked:
        raise Refusal(f"Keys lie in the prompt, so they cannot be {EVERYWHERE}. Use prompt.all.")
    if keys == BOS and not design.bos and keys not in design.marked:
        raise Refusal("This study's prompts have no BOS to attend to. Choose other keys.")
    if keys not in ("", BOS):
        require_regions([keys], design.pairs)


def require_of_table(design: Design, test: Patch | Circuit) -> None:
    """Refuse a circuit, an edit or a subspace that needs what the table lacks."""
    if isinstance(test, Circuit):
        require_a_source(design, test.of)
        if test.region == EVERYWHERE and EVERYWHERE not in design.marked:
            raise Refusal(f"A circuit's units count within the prompt, and so not {EVERYWHERE}. Use prompt.all.")
        require_regions([test.region], design.pairs)
        return
    subspace = test.fitted_subspace
    if test.edit.needs_given and not test.given:
        raise Refusal("There is nothing to restore. Add the edits to undo, as in --given noise:subject.all@embedding.")
    for patch in (test, *test.given):
        require_swappable(design, patch, patch.regions)
        require_keys(design, patch.keys)
        if patch.needs_source and design.conditions != CONDITIONS:
            remedy = (
                "Add --vector FILE" if patch.dose else "Use the edit zero, mean or noise or, at a pattern, knockout"
            )
            raise Refusal(f"The table has no source, so {patch.edit.noun} has no donor. {remedy}.")
    if design.conditions != CONDITIONS:
        if test.outcome.reads is Reading.KL_FROM_DONOR:
            raise Refusal(f"The table has no source, so {test.outcome} has no donor. Use --outcome kl.")
        if subspace:
            raise Refusal(
                "The table has no source, so there is no difference to fit. Give --subspace a file of directions."
            )
    if subspace and subspace.method == "mean" and not subspace.fit_on and test.steers_by_mean_difference:
        raise Refusal(
            "Steering already moves along the mean difference, so that subspace changes nothing. Leave it out."
        )
    require_one_way_round(design, test)
    if subspace and subspace.method == "das":
        has_sets = any(len(each.members + each.ids) > 1 for pair in design.pairs for each in pair.answers.values())
        if has_sets or design.candidates != CONDITIONS:
            has = "sets of answers" if has_sets else "one answer for both prompts"
            raise Refusal(f"DAS teaches the donor's own answer, and this table has {has}. Use --subspace mean.")


def require_swappable(design: Design, patch: Patch, regions: Sequence[str]) -> None:
    """Refuse a swap, or DAS, which trains by swapping, at tokens that follow the prompt."""
    swaps = patch.edit.copies_donor or (patch.fitted_subspace and patch.fitted_subspace.method == "das")
    if swaps and EVERYWHERE in regions and EVERYWHERE not in design.marked:
        raise Refusal(
            f"The region {EVERYWHERE} cannot be swapped, since the donor has no tokens after its prompt. "
            "Use prompt.all, or another edit."
        )


def require_one_way_round(design: Design, test: Patch) -> None:
    """Refuse steering, or a mean direction, in pairs that may cancel each other."""
    if test.uses_mean_difference and design.rules.orients_pairs and (doubt := orientation.doubt(design)):
        raise Refusal(
            f"Steering and a mean subspace take the mean of source less base, and these pairs may cancel: {doubt}. "
            "Add a column base_type that says what each base is, such as singular or plural, with the same two names "
            "in every construction. If all stand the same way round, give all the same one."
        )


def require_a_source(design: Design, of: str) -> None:
    if design.conditions != CONDITIONS:
        raise Refusal(f"The table has no source, and a circuit of {of} is of the difference between two prompts.")


def _require_paths(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse receivers that the model lacks or that no site feeds, and sites that are no senders."""
    graph = checkpoint.graph
    if wrong := [site for site in sites if site.place.component not in ("head", "mlp")]:
        raise Refusal(
            f"--to confines an edit of heads or MLPs, and {wrong[0]} is neither. A map needs --component head or mlp."
        )
    for site in (site for patch in test.given for site in patch.named_sites):
        if site.place.component not in ("embedding", "head", "mlp"):
            raise Refusal(
                f"A path runs between senders and receivers, so its given edits must be of heads, MLPs or the "
                f"embedding, and {site} is none of those."
            )
    for name, receiver in zip(test.to, test.receivers, strict=True):
        if receiver.layer >= graph.blocks or receiver.head >= graph.heads:
            raise Refusal(
                f"--to {name}: {checkpoint.source.location} has {graph.blocks} blocks of {graph.heads} heads, from 0."
            )
        if not any(graph.feeds(site.place, receiver) for site in sites):
            raise Refusal(f"--to {name}: no site comes before that receiver, so nothing could reach it.")


def require_of_model(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse a site that the model lacks, or whose states are not as wide as the user's directions or vector."""
    for patch in test.given:
        require_of_model(patch, patch.named_sites, checkpoint)
    for site in sites:
        require_site(site, checkpoint)
        if problem := test.why_not_at(site):
            raise Refusal(f"{site} cannot take this patch: {problem}.")
        if isinstance(test.subspace, Directions) and len(test.subspace.columns) != checkpoint.width(site.place):
            raise Refusal(
                f"The directions in {test.subspace.name} have {len(test.subspace.columns)} units, and the state at "
                f"{site} has {checkpoint.width(site.place)}. Give directions for this model and component, in rows."
            )
        if test.vector and len(test.vector.values) != checkpoint.width(site.place):
            raise Refusal(
                f"The vector in {test.vector.name} has {len(test.vector.values)} units, and the state at {site} has "
                f"{checkpoint.width(site.place)}. Give a vector for this model and component."
            )
        if test.control == OTHERS and site.place.component not in BY_HEAD:
            raise Refusal(f"--control others edits other heads, and {site} is no head. Leave it out.")
    patterns.require_of_model(test, sites, checkpoint)
    if test.to:
        _require_paths(test, sites, checkpoint)
