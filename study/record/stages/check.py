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
    """Show the materials and, for each model, some prompts, its memory and the stamp that it would get.

    A refusal carries what had been shown by then.
    """
    run = start.look_up(kind, request)
    shown = list(kind.show(run.design))
    try:
        for model in run.ladder:
            shown += [Heading(model.name), *kind.align(run.design, model.checkpoint())]
            fits, sentence = loading.memory(model, run.options, run.registration.precision)
            shown.append(sentence if fits else Notice(sentence))
            if kind.gated:
                shown.append(rules.forecast(run, model))
        loading.require_memory(run.ladder[0], run.options, run.registration.precision)
    except (Refusal, EngineError) as error:
        raise Refusal(str(error), shown) from None
    return shown
