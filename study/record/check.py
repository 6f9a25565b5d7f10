"""Show what a run would feed the model, from its tokenizer and config alone."""

from __future__ import annotations

from patchstudy.analysis.sections import Heading, Notice, Part
from patchstudy.traces.job import EngineError

from ..errors import Refusal
from ..measure import loading
from . import start
from .folder import RunFolder, is_run
from .kind import D, Kind
from .start import Request


def check(kind: Kind[D], request: Request) -> list[Part]:
    if request.run and is_run(request.run):
        run = start.reopen(kind, RunFolder.undamaged(request.run), request)
        design, ladder, options = run.design, run.ladder, run.options
    else:
        design = kind.parse(kind.gather(request.study, request.files), {**kind.choices, **request.choices})
        ladder, options = start.resolve(kind, design, request), request.options
    shown = list(kind.show(design))
    try:
        for model in ladder:
            shown += [Heading(model.name), *kind.align(design, model.checkpoint())]
            fits, sentence = loading.memory(model, options)
            shown.append(sentence if fits else Notice(sentence))
        loading.require_memory(ladder[0], options)
    except (Refusal, EngineError) as error:
        raise Refusal(str(error), shown) from None
    return shown
