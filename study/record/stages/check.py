"""Show what a run would feed the model, from its tokenizer and config alone."""

from __future__ import annotations

from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.study.errors import Refusal
from patchstudy.study.measure import loading
from patchstudy.traces.errors import EngineError

from ..evidence import rules
from ..folder.opened import Request
from ..kind import D, Kind
from . import start


def check(kind: Kind[D], request: Request) -> list[Part]:
    run = start.look_up(kind, request)
    design, ladder, options = run.design, run.ladder, run.options
    shown = list(kind.show(design))
    try:
        for model in ladder:
            shown += [Heading(model.name), *kind.align(design, model.checkpoint())]
            fits, sentence = loading.memory(model, options)
            shown.append(sentence if fits else Notice(sentence))
            shown += [rules.forecast(run, model)] if kind.gated else []
        loading.require_memory(ladder[0], options)
    except (Refusal, EngineError) as error:
        raise Refusal(str(error), shown) from None
    return shown
