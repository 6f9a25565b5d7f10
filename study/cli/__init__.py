"""The `patchstudy` command. Each subcommand calls one function of the Python API, and takes its flags from it."""

import atexit
import gc
import os
import sys

import typer

from ..errors import ProcessLost, Refusal
from ..measure.processes.launch import Torchrun
from . import chain, commands, help

app = typer.Typer(
    cls=help.Group,
    help="Preregistered activation-patching studies on language models.",
    epilog="Commands joined by --then work on one run, in one process, and stop at the first that fails.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
commands.add_to(app)


def main() -> None:
    """Set up the process, and run its command line."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch makes a million objects, which full collections would scan again and again, and once more at exit.
    gc.set_threshold(20_000, 10, 200)
    atexit.register(gc.freeze)
    if torchrun := Torchrun.found():
        _run_under(torchrun, sys.argv[1:])
    else:
        run(sys.argv[1:])


def _run_under(torchrun: Torchrun, words: list[str]) -> None:
    """Run the command line in torchrun's first process. Each other process only scores what that one sends it."""
    from ..measure.processes import teams, worker

    if torchrun.rank:
        worker.serve(torchrun.store, torchrun.rank, torchrun.local_rank, is_local=False)
    try:
        with teams.under(torchrun):
            run(words)
    except ProcessLost as error:
        sys.exit(f"patchstudy: {error}")


def run(words: list[str]) -> None:
    """Run a command, or several joined by --then. It ends in SystemExit, as a typer application does."""
    steps = chain.steps(words) or [[]]
    if len(steps) == 1:
        app(steps[0], obj=chain.Chain())
    _check_chain(steps)
    from ..measure import loading

    shared = chain.Chain()
    with loading.keeping():
        for arguments in steps:
            if arguments[0] in chain.NEED_NO_MODEL:
                loading.release()
            try:
                app(arguments, obj=shared)
            except SystemExit as end:
                if end.code:
                    raise
    sys.exit(0)


def _check_chain(steps: list[list[str]]) -> None:
    """Parse every command of a chain, and exit at a mistake, before the first command has spent its families."""
    known = typer.main.get_group(app).commands
    parsed = []
    try:
        for name, *words in steps:
            if name not in known:
                raise Refusal(f"There is no command {name!r}. Choose from: {', '.join(known)}.")
            parsed.append((name, known[name].make_context(name, words).params))
        chain.require_runs(parsed)
    except typer.Exit as end:
        sys.exit(end.exit_code)
    except Refusal as refusal:
        sys.exit(f"patchstudy: {refusal}")
    except typer.TyperException as error:
        sys.exit(f"patchstudy: {name}: {error.format_message()}")
