"""Derive a command's flags and help from the signature and docstring of its function."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from ..measure.options import Option, Options, alternatives, declaration

Function = Callable[..., Any]


def help_text(function: Function) -> str:
    """Give the docstring up to its paragraph that begins with "Returns", which concerns only Python."""
    docstring = inspect.getdoc(function) or ""
    return docstring.partition("\n\nReturns ")[0]


def spelled(keyword: str) -> str:
    """Give a keyword's flag: `batch_size` is `--batch-size`."""
    return "--" + keyword.replace("_", "-")


def for_typer(function: Function) -> list[Parameter]:
    """Give the function's parameters, annotated as typer reads them."""
    parameters = []
    for parameter, python_type, option in _declared(function):
        command_line_type = option.command_line_type or _command_line_type(python_type)
        annotation = Annotated[command_line_type, _typer_info(parameter.name, option)]  # type: ignore[valid-type]
        parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=annotation))
    return parameters


def keywords_where(functions: Iterable[Function], test: Callable[[Option], bool]) -> list[str]:
    """List the keywords, of any of these functions, whose Option passes the test."""
    keywords = []
    for function in functions:
        for parameter, _, option in _declared(function):
            if test(option) and parameter.name not in keywords:
                keywords.append(parameter.name)
    return keywords


def _declared(function: Function) -> Iterator[tuple[Parameter, Any, Option]]:
    """Yield each parameter with its type and its Option. `**options` stands for the fields of Options."""
    parameters = dict(inspect.signature(function).parameters)
    if parameters.pop("options", None):
        parameters |= inspect.signature(Options).parameters
    for parameter in parameters.values():
        python_type, option = declaration(parameter.annotation)
        if option is None:
            raise TypeError(f"{function.__name__}'s `{parameter.name}` has no Option. Declare it in api/option.py.")
        yield parameter, python_type, option


def _command_line_type(python_type: Any) -> Any:
    """Choose the one type that typer parses, where Python takes any of several."""
    members = alternatives(python_type)
    for member in members:
        if get_origin(member) is Sequence:
            [item] = get_args(member)
            return list[_command_line_type(item)]  # type: ignore[misc]
    if os.PathLike[str] in members:
        return Path
    if str in members:
        return str
    return members[0]


def _typer_info(keyword: str, option: Option) -> Any:
    """Translate an Option into typer's Argument or Option."""
    settings: dict[str, Any] = {
        "help": option.help,
        "min": option.min,
        "max": option.max,
        "case_sensitive": option.case_sensitive,
    }
    if option.positional:
        return typer.Argument(**settings)
    if option.opposite:
        return typer.Option(f"{spelled(keyword)}/{option.opposite}", **settings)
    return typer.Option(spelled(keyword), **settings)
