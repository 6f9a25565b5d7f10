"""Show what a run would feed the model, from its tokenizer and config alone."""

from __future__ import annotations

from collections.abc import Iterator

from patchstudy.analysis.sections import Heading, Notice, Part

from .. import models, start, terminal
from ..folder import is_run
from ..start import Request
from ..tokens import Encoder
from .design import V4
from .items import Item
from .stages import align


def check(request: Request) -> None:
    if request.run and is_run(request.run):
        run = start.reopen(V4, request.run, request)
        design, ladder, options = run.design, run.ladder, run.options
    else:
        design = V4.parse(V4.gather(request))
        ladder, options = start.resolve(V4, design, request.models), request.options
    study = design.study
    terminal.show([Heading("Demonstrations"), design.demonstrations, Heading("Families")])
    for split in ("development", "confirmation"):
        terminal.show(f"{split}: {', '.join(family.values())}" for family in getattr(design, split))
    for model in ladder:
        checkpoint = models.describe(model)
        families = align(design, model)
        block = study.site.block(checkpoint.blocks)
        heading = f"{model.name}: | parts tokens, [[gap]] is removed, <<site>> is patched after block {block}"
        shown = families[0][:: 2 * len(study.questions)]  # one prompt of each construction
        terminal.show([Heading(heading), *_marked(shown, study.site.region, Encoder(checkpoint))])
        fits, sentence = models.memory(checkpoint, options)
        terminal.show([f"All {len(families)} families align.", sentence if fits else Notice(sentence)])
    models.require_memory(models.describe(ladder[0]), options)


def _marked(items: list[Item], region: str, encoder: Encoder) -> Iterator[Part]:
    for item in items:
        pieces = encoder.pieces(item.pair.prompts["clean"].tokens)
        for index in item.pair.gap:
            pieces[index] = f"[[{pieces[index]}]]"
        pieces[item.pair.sites[region]] = f"<<{pieces[item.pair.sites[region]]}>>"
        candidates = " or ".join(repr("|".join(encoder.pieces(tokens))) for tokens in item.candidates)
        yield f"{'|'.join(pieces[item.stem :]).lstrip(chr(10) + '|')}  →  {candidates}\n"
