"""The table of commands, and how one is run: this is the one place where an error becomes a message."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..api import continuing, editing, results, starting
from ..errors import AGAIN, Refusal
from . import flags, help
from .chain import Chain
from .flags import Function

COMMANDS: dict[str, Function] = {
    "check": starting.check,
    "register": starting.register,
    "dev-gate": starting.dev_gate,
    "confirm": continuing.confirm,
    "explore": continuing.explore,
    "map": continuing.map_sites,
    "circuit": continuing.find_circuit,
    "panel": starting.panel,
    "address": starting.run_address,
    "surprisal": starting.run_surprisal,
    "init": editing.init,
    "amend": editing.amend,
    "report": results.report,
    "audit": results.audit,
    "export": results.export,
    "compare": results.compare,
    "power": results.power,
}
_ONLY_ONCE = flags.keywords_where(COMMANDS.values(), lambda option: option.only_once)
_MAKE_ANOTHER_RUN = flags.keywords_where(COMMANDS.values(), lambda option: option.makes_another_run)


def add_to(app: typer.Typer) -> None:
    """Add every command to the application."""
    for name, function in COMMANDS.items():
        app.command(name, cls=_Command, help=flags.help_text(function))(_callback(name, function))


class _Command(help.Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse two files under one flag, since typer would drop the first without a word."""
        given = [word.partition("=")[0] for word in args]
        repeatable = {flag for each in self.params if each.multiple for flag in each.opts}
        for flag in map(flags.spelled, _ONLY_ONCE):
            if given.count(flag) > 1 and flag not in repeatable:
                print(f"patchstudy: {flag} is given twice. A run takes one: start a run for each.", file=sys.stderr)
                raise typer.Exit(1)
        return super().parse_args(ctx, args)


def _callback(name: str, function: Function) -> Callable[..., None]:
    """Make what typer calls for a command. A failure ends in one message, never a traceback."""

    def callback(context: typer.Context, **given: Any) -> None:
        try:
            chain = context.obj or Chain()
            makes_another_run = any(given.get(keyword) for keyword in _MAKE_ANOTHER_RUN)
            _call(function, chain.flags_for(name, given, makes_another_run), chain)
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("PATCHSTUDY_DEBUG") or isinstance(error, BrokenPipeError):
                raise
            print(f"patchstudy: {_message(error)}", file=sys.stderr)
            raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None

    # typer finds a command's flags in its callback's signature.
    context = inspect.signature(callback).parameters["context"]
    parameters = [context, *flags.for_typer(function)]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback


def _call(function: Function, keywords: dict[str, Any], chain: Chain) -> None:
    """Call a function of the API, show what it gives, and leave its run to the rest of the chain."""
    from patchstudy.analysis import Run

    from ..api.calls import public
    from . import terminal

    try:
        outcome = public(function)(**keywords)
        if isinstance(outcome, Run):
            chain.run = outcome.path.resolve()
        terminal.show_outcome(outcome, function.__name__)
    except Refusal as refusal:
        terminal.show(refusal.shown)
        raise


def _message(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {AGAIN}"
    return f"Unexpected {type(error).__name__}: {error}. Set PATCHSTUDY_DEBUG=1 for a traceback to report."
