"""The command line's shared flags, and the one place where an error becomes a message."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from ..errors import AGAIN, Refusal
from .chain import Chain

NewRun = Annotated[Path | None, Option("--run", help="The run folder. By default, one under runs/.")]
GatedRun = Annotated[Path | None, Option("--run", help="The gate's run folder. By default, the latest gate's.")]
AnyRun = Annotated[Path, Argument(help="A run folder.")]
# Released, and now always so: every run that starts or continues becomes the latest.
Latest = Annotated[bool, Option("--latest", hidden=True)]
Ladder = Annotated[
    list[str] | None, Option("--model", help="A hub id[@revision], a folder or `rehearsal`. Repeat for a ladder.")
]
Models = Annotated[list[str] | None, Option("--model", help="A hub id[@revision] or a folder.")]
StudyFile = Annotated[Path | None, Option("--study", help="A study file, its folder, `agreement` or `ioi`.")]
Families = Annotated[Path | None, Option("--families", help="A CSV file of families.")]
Demonstrations = Annotated[Path | None, Option("--demonstrations", help="The text placed before each item.")]
Pairs = Annotated[Path | None, Option("--pairs", help="A table of minimal pairs, or a folder of CausalGym's files.")]
Construction = Annotated[list[str] | None, Option(help="Keep only the pairs of this construction. Repeatable.")]
Sites = Annotated[
    list[str] | None,
    Option("--site", help="For minimal pairs: REGION@BLOCK[.attention|.mlp|.HEAD]. Repeat to patch several together."),
]
Chat = Annotated[bool | None, Option(help="Put each prompt inside the tokenizer's chat template.")]
ComparisonFolder = Annotated[Path, Option("--out", help="The folder for the comparison.")]
Facts = Annotated[Path | None, Option(help="A CSV file of entities and their answers.")]
Wordings = Annotated[Path | None, Option(help="A text file with one wording on each line.")]


class Engine(StrEnum):
    tree = "tree"
    literal = "literal"


class TextRule(StrEnum):
    exact = "exact"
    words = "words"


class Method(StrEnum):
    mean = "mean"
    das = "das"
    none = "none"


Subspace = Annotated[
    Method | None, Option(help="Patch only a subspace, fitted by the mean difference or by DAS.", case_sensitive=False)
]
Text = Annotated[
    TextRule | None,
    Option(help="Read the text byte for byte, or as words. By default, as it is plainly meant.", case_sensitive=False),
]
Rank = Annotated[int | None, Option(help="Of a DAS subspace. By default 1.")]
FitOn = Annotated[str | None, Option(help="Fit the subspace on this construction alone, and score all.")]
Seed = Annotated[int | None, Option(help="Of DAS's first subspace and its order of pairs. By default 0.")]
_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD
_OPTIONS = {
    "engine": Annotated[Engine | None, Option(help="tree (the default), or one forward per candidate.")],
    "remote": Annotated[bool | None, Option("--remote/--local", help="Run on the NDIF server at NDIF_HOST.")],
    "device": Annotated[str | None, Option(help="cpu or cuda[:N]. By default, CUDA where there is one.")],
    "device_map": Annotated[str | None, Option(help="`auto` spreads the model over GPUs, memory and disk.")],
    "max_memory": Annotated[list[str] | None, Option(help="A device map's limit, as 0=70GiB or cpu=30GB.")],
    "batch_size": Annotated[int | None, Option(min=1, max=64, help="Families in one forward, or one remote job.")],
    "allow_reduced_precision": Annotated[
        bool | None, Option("--allow-reduced-precision", help="Go on below float32, stamped exploratory.")
    ],
    "disclose": Annotated[str | None, Option(help="Why patchstudy's source changed since the run was frozen.")],
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of two files under one flag, the first would be dropped without a word."""
        for flag in ("--study", "--items", "--pairs", "--families", "--demonstrations", "--facts", "--wordings"):
            if [word.partition("=")[0] for word in args].count(flag) > 1:
                print(f"patchstudy: {flag} is given twice. A run takes one: start a run for each.", file=sys.stderr)
                raise typer.Exit(1)
        return super().parse_args(ctx, args)


def calls(function: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a declaration of flags into a command that calls this function of the API, and shows what it gives.

    `**options` stands for the flags that every stage has. A failure ends in one message, never a traceback.
    """

    def command(declaration: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(declaration)
        def run(context: typer.Context, **flags: Any) -> None:
            try:
                chain = context.obj or Chain()
                _call(function, chain.flags_for(str(context.info_name), flags), chain)
            except (Exception, KeyboardInterrupt) as error:
                if os.environ.get("PATCHSTUDY_DEBUG") or isinstance(error, BrokenPipeError):
                    raise
                print(f"patchstudy: {_message(error)}", file=sys.stderr)
                raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None

        own, keyword = dict(inspect.signature(declaration).parameters), inspect.Parameter.KEYWORD_ONLY
        if own.pop("options", None):
            own |= {name: inspect.Parameter(name, keyword, default=None, annotation=f) for name, f in _OPTIONS.items()}
        own = {"context": inspect.Parameter("context", _POSITIONAL, annotation=typer.Context), **own}
        run.__signature__ = inspect.Signature([*own.values()])  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in own.items()}
        return run

    return command


def _call(function: str, flags: dict[str, Any], chain: Chain) -> None:
    from patchstudy.analysis import Run

    from ..api import commands as api
    from . import terminal

    arguments = {name: value.value if isinstance(value, StrEnum) else value for name, value in flags.items()}
    try:
        outcome = getattr(api, function)(**arguments)
        if isinstance(outcome, Run):
            chain.run = outcome.path.resolve()
        terminal.show_outcome(outcome, function)
    except Refusal as refusal:
        terminal.show(refusal.shown)
        raise


def _message(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {AGAIN}"
    return f"Unexpected {type(error).__name__}: {error}. Set PATCHSTUDY_DEBUG=1 for a traceback to report."
