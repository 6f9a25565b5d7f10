"""What a test does that a reader of its result might not expect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.spec.edits import MEAN
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.wording.phrases import listed

from .. import orientation
from ..passes.editor import Editor
from ..passes.queries import Patches
from ..prompts import Item


def of(patches: Patches, items: list[Item], sites: Sequence[NamedSite]) -> Iterator[Deviation]:
    """The warnings of a test at these sites, and of its given edits."""
    test = patches.test
    yield from _of_edit(patches.editor, items, sites)
    yield from of_given(patches, items)
    has_selectivity = patches.subspaces and patches.outcome.is_of_logp
    if has_selectivity and not test.uses_mean_difference and (doubt := orientation.doubt(patches.design)):
        yield warning(
            "selectivity may be too high, since the arbitrary answers need every pair the same way round, and "
            f"{doubt}. A column base_type would settle that"
        )


def of_given(patches: Patches, items: list[Item]) -> Iterator[Deviation]:
    for editor in patches.given:
        yield from _of_edit(editor, items, editor.patch.named_sites)


def _of_edit(editor: Editor, items: list[Item], sites: Sequence[NamedSite]) -> Iterator[Deviation]:
    design, test = editor.design, editor.patch
    for site in {site.region: site for site in sites if site.is_a_span}.values():
        having = [item for item in items if item.has_region(site.region)]
        recipients = [(item.pair, item.tokens[condition]) for item in having for condition in design.recipients]
        if editor.means and test.edit == MEAN and design.takes_means_by_token(test):
            yield from of_pooled_means(editor, having, site)
        to_the_end = [tokens for _, tokens in recipients if tokens.at(site.region)[-1] == tokens.prompt.last]
        if long := sum(any(len(member) > 1 for member in tokens.every_member) for tokens in to_the_end):
            yield warning(
                f"the edit of {site.region} ends with the prompt. After {long} of {len(recipients)} prompts an answer "
                "has several tokens, and their own states are not edited. The region everywhere has those too"
            )
    answers = {str(pair.answers[design.candidates[0]]) for pair in design.pairs if "source" not in pair.prompts}
    if test.edit == MEAN and len(answers) == 1:
        yield warning(
            "every prompt has the same answer, so their mean keeps whatever leads to it, and may remove nothing. "
            "Add prompts that have the rival answer, as rows or as a column source"
        )


def of_pooled_means(editor: Editor, items: Sequence[Item], site: NamedSite) -> Iterator[Deviation]:
    """Warn of prompts in which a span has no mean for each of its tokens."""
    assert editor.means
    recipients = [(item.pair, item.tokens[condition]) for item in items for condition in editor.design.recipients]
    pooled = [
        pair.name
        for pair, tokens in recipients
        if not editor.means.has_tokens(pair.family, site, len(tokens.at(site.region)))
    ]
    if pooled:
        yield warning(
            f"in {len(pooled)} of {len(recipients)} prompts, no fitting prompt has as many tokens in "
            f"{site.region}, so the mean over all its tokens stands at each: {listed([*dict.fromkeys(pooled)])}"
        )
