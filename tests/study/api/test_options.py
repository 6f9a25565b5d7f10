"""Each option is declared once, and the command line and Python both follow that declaration."""

import dataclasses
import inspect
import pickle
import pydoc
import re
import shlex
from typing import Annotated, Any

import pytest
import typer

from patchstudy import study
from patchstudy.analysis.runs import links
from patchstudy.analysis.wording import parts
from patchstudy.study.api import calls, option
from patchstudy.study.cli import app, commands, flags
from patchstudy.study.measure.options import Option, Options
from support import ok

RENAMED = {"map": "map_sites", "circuit": "find_circuit", "address": "run_address", "surprisal": "run_surprisal"}
COMMANDS = typer.main.get_command(app).commands


def function_name(command):
    return RENAMED.get(command, command.replace("-", "_"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_flags_are_its_functions_keywords_with_the_same_defaults(command):
    signature = inspect.signature(getattr(study, function_name(command)))
    keywords = {name: parameter.default for name, parameter in signature.parameters.items()}
    if "options" in keywords:
        del keywords["options"]
        keywords |= dataclasses.asdict(Options())
    found = {}
    for flag in COMMANDS[command].params:
        found[flag.name] = inspect.Parameter.empty if flag.required else flag.default
        assert flag.help and flag.opts in ([flag.name], ["--" + flag.name.replace("_", "-")])
    assert found == keywords


def test_only_the_notebooks_functions_have_no_command():
    without = set(study.__all__) - set(map(function_name, COMMANDS))
    assert without == {
        "Refusal",
        "Study",
        "Patch",
        "Read",
        "Circuit",
        "Hypothesis",
        "load_model",
        "patch",
        "word_surprisal",
    }


def test_an_option_has_one_name_and_one_default_in_every_command():
    seen = {}
    for function in commands.COMMANDS.values():
        for name, parameter in inspect.signature(function).parameters.items():
            if name != "options" and parameter.default is not parameter.empty:
                use = (name, parameter.default)
                assert seen.setdefault(parameter.annotation, use) == use, function.__name__


def test_the_defaults_that_repeat_constants_of_analysis_agree_with_them():
    assert option.LATEST == links.LATEST
    assert (option.ONE_COLUMN, option.TWO_COLUMNS) == (parts.ONE_COLUMN, parts.TWO_COLUMNS)


def test_one_declaration_gives_the_flag_the_limits_and_both_helps():
    Steps = Annotated[int | None, Option("Steps along the path.", min=1)]

    def walk(*, path_steps: Steps = None, **options: Any) -> Any:
        """Take a walk."""
        return path_steps

    [parameter, *_] = flags.for_typer(walk)
    parsed_as, flag = parameter.annotation.__origin__, parameter.annotation.__metadata__[0]
    assert (parsed_as, flag.default, flag.min, flag.help) == (int, "--path-steps", 1, "Steps along the path.")
    public = calls.public(walk)
    assert public(path_steps=2) == 2 and "path_steps: Steps along the path." in public.__doc__
    with pytest.raises(study.Refusal, match="path_steps = 0"):
        public(path_steps=0)


def test_a_keyword_that_is_not_declared_is_named():
    def walk(*, steps: int = 1): ...

    with pytest.raises(TypeError, match="`steps` has no Option"):
        flags.for_typer(walk)


def test_help_in_python_shows_types_and_every_option():
    page = pydoc.render_doc(study.confirm, renderer=pydoc.plaintext)
    assert "rank: int | None = None" in page and "batch_size: Families in one forward" in page


def test_a_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(study.confirm)) is study.confirm


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_has_every_flag_and_an_example_that_parses(command):
    text = ok(command, "--help")
    assert all(flag.opts[0] in text or flag.name.upper() in text.upper() for flag in COMMANDS[command].params)
    [example] = re.findall(rf"Example:\n  patchstudy {command} (.*)", text)
    assert any(COMMANDS[command].make_context(command, shlex.split(example)).params.values())


def test_help_lists_every_command_once_with_the_main_path_first():
    names = re.findall(r"^  ([a-z][a-z-]+)  +[A-Z]", ok("--help"), re.M)
    assert names[:5] == ["check", "register", "dev-gate", "confirm", "report"] and sorted(names) == sorted(COMMANDS)
