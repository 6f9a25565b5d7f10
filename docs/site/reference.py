"""The pages that are generated from the code, so that they cannot drift from it."""

from __future__ import annotations

import html
import inspect
from collections.abc import Iterator
from typing import Any

import typer

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.study import cli
from patchstudy.study.cli.help import EXAMPLES
from patchstudy.traces.models.architectures import ARCHITECTURES

_PUBLIC_MEMBERS = {
    "Run": ["verdicts", "patching", "tests", "map", "circuit", "results", "history", "state"],
    "Study": ["read", "write", "replace"],
}


def commands() -> str:
    """Each command's `--help`."""
    group = typer.main.get_group(cli.app)
    parent = group.context_class(group, info_name="patchstudy")
    parts = ["# Commands and flags", f"This is what `--help` prints. {html.escape(str(group.epilog))}"]
    for heading, names in EXAMPLES.items():
        parts.append(f"## {heading}")
        for name in names:
            command = group.commands[name]
            context = command.context_class(command, info_name=name, parent=parent, terminal_width=86)
            parts += [f"### `{name}`", f"```text\n{command.get_help(context)}\n```"]
    return "\n\n".join(parts)


def api() -> str:
    """Each public name, with its signature and its docstring."""
    parts = ["# Python API", "These names are public, and the rest is internal. [Python](python.md) shows them in use."]
    for module in (study, analysis, figures):
        parts.append(f"## `{module.__name__}`")
        for name in module.__all__:
            parts += _described(name, getattr(module, name))
    return "\n\n".join(parts)


def architectures() -> str:
    opening = (
        "These run on the fast [tree engine](engine.md). The last three columns name the modules that a "
        "[site](interventions.md#sites) refers to. [Models](models.md) has the exceptions."
    )
    lines = ["| architecture | `model_type` | attention | its heads' projection | MLP |", "|---|---|---|---|---|"]
    for name, row in ARCHITECTURES.items():
        title = f"{row.title}, without `{row.literal_if}`" if row.literal_if else row.title
        mlp = f"`{row.mlp}`, without `{row.no_mlp_if}`" if row.no_mlp_if else f"`{row.mlp}`"
        lines.append(f"| {title} | `{name}` | `{row.attention}` | `{row.projection}` | {mlp} |")
    return "\n\n".join(["# Architectures", opening, "\n".join(lines)])


def _described(name: str, value: Any) -> Iterator[str]:
    is_an_error = inspect.isclass(value) and issubclass(value, Exception)
    yield f"### `{name}`"
    yield f"```python\n{name}{'' if is_an_error else _parameters(value)}\n```"
    text, _, options = (inspect.getdoc(value) or "").partition("\n\nOptions:")
    yield html.escape(text, quote=False)
    lines = [line.strip().partition(": ") for line in options.strip().splitlines()]
    yield "\n".join(f"- `{option}`: {html.escape(help, quote=False)}" for option, _, help in lines)
    if inspect.isclass(value) and not is_an_error:
        yield "\n".join(_members(value))


def _parameters(value: Any) -> str:
    """A signature without its types, which the options' help puts better. A long one has a line for each."""
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = str(inspect.Signature(bare))
    return text if len(text) < 70 else "(\n" + "".join(f"    {each},\n" for each in bare) + ")"


def _members(owner: type) -> Iterator[str]:
    for name in _PUBLIC_MEMBERS.get(owner.__name__, ["replace"]):
        member = getattr(owner, name)
        yield f"- `.{name}`: {html.escape(' '.join(str(inspect.getdoc(member)).split()), quote=False)}"
