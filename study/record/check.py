"""Show what a run would feed the model, from its tokenizer and config alone."""

from __future__ import annotations

from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.traces.errors import EngineError

from ..errors import Refusal
from ..measure import loading
from . import evidence, start
from .kind import D, Kind
from .start import Request


def check(kind: Kind[D], request: Request) -> list[Part]:
    run = start.look_up(kind, request)
    design, ladder, options = run.design, run.ladder, run.options
    shown = list(kind.show(design))
    try:
        for model in ladder:
            shown += [Heading(model.name), *kind.align(design, model.checkpoint())]
            fits, sentence = loading.memory(model, options)
            shown.append(sentence if fits else Notice(sentence))
            shown += [evidence.forecast(run, model)] if kind.gated else []
        loading.require_memory(ladder[0], options)
    except (Refusal, EngineError) as error:
        raise Refusal(str(error), shown) from None
    return shown
