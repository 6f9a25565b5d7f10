"""What a V4-style study will do, in words, for its preregistration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from patchstudy.analysis.cells import required
from patchstudy.analysis.wording.parts import Heading, Part, Table, Verbatim

from .design import Design


def plan(design: Design, blocks: Mapping[str, int]) -> Iterator[Part]:
    study, gated = design.study, len(design.development)
    yield from (Heading("Materials"), Table("families", "The families", pd.DataFrame(design.families)))
    yield "Each prompt is any demonstrations and then one item, in this form. Both orders of the participants are used."
    yield Verbatim(f"{design.demonstrations}\n\n{study.prompt.item}".strip())
    yield f"A candidate is “{study.prompt.candidate}”, and scores as the sum of its tokens' log probabilities."
    yield Heading("Site")
    places = " and ".join(f"{study.site.block(count)} of {name}" for name, count in blocks.items())
    yield (
        f"The last token of the region “{study.site.region}”, at the output of zero-based block {places}. It is "
        "patched in both directions, between the clean prompt and one with the marked tokens removed and all other "
        "position ids kept."
    )
    yield Heading("Gate")
    yield (
        f"In each construction and question, {required(gated, study.gate.fraction)} of the {gated} development "
        "families must be answered rightly under both orders, in the clean condition. Ties fail. If no model passes, "
        "that is the result, and no confirmation family is scored."
    )
    yield Heading("Controls")
    swaps = ", ".join(f"{new} in place of {old}" for old, new in study.controls.lexical.items())
    yield (
        f"The identity patch, which must move no score by more than {study.tolerances.identity:g} nats; a lexical "
        f"patch ({swaps}); and {study.controls.random_directions} seeded random direction(s). The last two are matched "
        "to the cross patch's L2 norm."
    )
    yield Heading("Analysis")
    yield (
        "The effect is the change in the first-versus-second log odds, with gap-to-clean reversed, averaged over "
        "directions and orders within each family. Each contrast is reported for every kind of patch, and for the "
        f"cross patch less each control. {design.interval_rule.in_words()}"
    )
