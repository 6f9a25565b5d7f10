"""A user's function, as text that can be frozen. Nothing here runs it: only `study/measure/code.py` does."""

from __future__ import annotations

import ast
import builtins
import hashlib
import inspect
import re
import symtable
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .files import File, read_bytes

MAX_CODE_BYTES = 1_000_000
NAMED = re.compile(r"\s*(?P<file>.+\.py)\s*:\s*(?P<function>[^\W\d]\w*)\s*", re.IGNORECASE)
_LIBRARIES = {"np": "numpy", "torch": "torch"}  # that a notebook's function may use without importing them
_HEADER = "from __future__ import annotations\n\nimport numpy as np\nimport torch\n\n\n"


@dataclass(frozen=True)
class Code(File):
    """One function of a Python file."""

    function: str
    is_the_callers: bool = field(default=False, compare=False)  # they gave it just now, so it is trusted
    live: Callable[..., Any] | None = field(default=None, compare=False, repr=False)  # if they gave the function itself
    why_unfrozen: str = field(default="", compare=False)  # if that one has no source that can stand by itself

    @classmethod
    def of(cls, name: str, data: bytes, function: str) -> Code:
        """A function of the file with this name. Refuses a file that cannot define it."""
        _require_function(name, _parsed(name, data), function)
        return cls(hashlib.sha256(data).hexdigest(), name, data, function)

    @classmethod
    def named(cls, text: str) -> Code | None:
        """Read the function that a text such as "mine.py:name" names. None if the text has another form."""
        parts = NAMED.fullmatch(text)
        if not parts:
            return None
        path = Path(parts["file"].strip()).expanduser()
        code = cls.of(path.name, read_bytes(path, MAX_CODE_BYTES), parts["function"])
        code.require_no_neighbours(path.parent)
        return replace(code, is_the_callers=True)

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Code:
        """Any callable, with its source if that can be frozen, as a file that is named by its hash."""
        name = getattr(function, "__name__", "")
        name = name if name.isidentifier() else "function"
        try:
            data = _source(function).encode()
        except Refusal as refusal:
            return cls(f"unfrozen {id(function)}", "", b"", name, True, function, str(refusal))
        sha256 = hashlib.sha256(data).hexdigest()
        return cls(sha256, f"{name}-{sha256:.8}.py", data, name, True, function)

    def frozen(self) -> Code:
        """As a run keeps it: only its source. Refuses a function that has none."""
        if self.why_unfrozen:
            raise Refusal(
                f"“{self.function}” cannot be frozen with a run, since {self.why_unfrozen}. Write it with "
                "def, and put its imports and constants inside it, or give it as mine.py:name. study.patch takes any."
            )
        return replace(self, live=None)

    def require_no_neighbours(self, folder: Path) -> None:
        """Refuse an import of a file in this folder, which would not be frozen with it."""
        for module in _imported(_parsed(self.name, self.data)):
            if not module or (folder / f"{module}.py").exists() or (folder / module / "__init__.py").exists():
                raise Refusal(
                    f"{self.name} imports {module or 'a file'} from beside it, and only {self.name} is frozen. "
                    "Copy what it needs into it."
                )

    @property
    def request(self) -> dict[str, str]:
        return {"function": self.function, "file": self.name, "sha256": self.sha256 if self.name else ""}

    @property
    def described(self) -> str:
        frozen = f" ({self.name}, SHA256 {self.sha256:.12})" if self.name else ""
        return f"the function {self.function}{frozen}"

    def __str__(self) -> str:
        return f"{self.name}:{self.function}" if self.name else self.function


def _parsed(name: str, data: bytes) -> ast.Module:
    try:
        return ast.parse(data, name)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refusal(f"{name} is not valid Python: {error}.") from None


def _require_function(name: str, module: ast.Module, function: str) -> None:
    """Refuse a module that never binds this name, or whose last definition of it cannot take two arguments."""
    names = symtable.symtable(ast.unparse(module), name, "exec").get_symbols()
    defined = {each.name: each.args for each in module.body if isinstance(each, ast.FunctionDef)}
    if function not in [each.get_name() for each in names if each.is_local()]:
        raise Refusal(f"{name} has no function {function}. It has: {', '.join(defined) or 'none'}.")
    if arguments := defined.get(function):
        count = len(arguments.posonlyargs) + len(arguments.args)
        if count - len(arguments.defaults) > 2 or (count < 2 and not arguments.vararg):
            raise Refusal(
                f"{name}:{function} must take two arguments: an outcome (logp, pair), and an edit (state, donor)."
            )


def _imported(module: ast.Module) -> Iterator[str]:
    """The top-level package of each import, or "" for a relative one."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "" if node.level else str(node.module).partition(".")[0]


def _source(function: Callable[..., Any]) -> str:
    """A file that defines just this function. Raises a Refusal that says why, if that would not be the same one."""
    is_wrapped, function = hasattr(function, "__wrapped__"), inspect.unwrap(function)
    if not inspect.isfunction(function) or function.__name__ != function.__code__.co_name or "<" in function.__name__:
        raise Refusal("it is not written with def")
    try:
        source = _HEADER + textwrap.dedent(inspect.getsource(function))
        module = ast.parse(source)
    except (OSError, SyntaxError):
        raise Refusal("Python cannot find its source") from None
    if is_wrapped and not getattr(module.body[-1], "decorator_list", None):
        raise Refusal("its source lacks what it was wrapped in")
    outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    for name in sorted(_global_names(symtable.symtable(source, "", "exec")) - {function.__name__}):
        if name in outside:
            is_the_same = inspect.ismodule(outside[name]) and outside[name].__name__ == _LIBRARIES.get(name)
        else:
            is_the_same = name in _LIBRARIES or hasattr(builtins, name)
        if not is_the_same:
            raise Refusal(f"it uses {name}, from outside it")
    return source


def _global_names(scope: symtable.SymbolTable) -> set[str]:
    """The global names that a scope, and those within it, look up."""
    own = {each.get_name() for each in scope.get_symbols() if each.is_referenced() and each.is_global()}
    return own.union(*map(_global_names, scope.get_children()))
