"""Follow a page of the manual as a reader would, and hold what it prints to what the page shows."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from patchstudy.study import cli
from support import ROOT

DOCS = ROOT / "docs"
TO_FOLLOW = [ROOT / "README.md", DOCS / "tutorial.md", *sorted(DOCS.glob("g*/*.md"))]
_NUMBER = r"[−-]?\d+\.\d+"


def blocks(page):
    """Each fenced block's language, the file that it is to be saved as, and its text."""
    return re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', Path(page).read_text(), re.S | re.M)


def commands(language, text):
    """Each command of a block, with the output that is shown for it."""
    text = text.replace("\\\n", " ")
    if language == "sh":
        return [(line, "") for line in text.splitlines() if line]
    return [part.partition("\n")[::2] for part in re.split(r"^\$ ", text, flags=re.M)[1:]]


def follow(page, stand_ins=None, compares=True):
    """In a folder that has a copy of docs/. `stand_ins` replaces commands that cannot run here as they are."""
    names, printed = {"__name__": "__main__"}, ""
    for number, (language, file, text) in enumerate(blocks(page)):
        shown = []
        if file:
            Path(file).parent.mkdir(exist_ok=True)
            Path(file).write_text(text)
        elif language in ("sh", "console"):
            for command, expected in commands(language, text):
                command = shlex.join(shlex.split(command, comments=True))
                printed = _run((stand_ins or {}).get(command, command))
                shown.append((expected, printed))
        elif language == "python":
            script = Path(f"block-{number}.py").resolve()  # so that a function has a source to freeze
            script.write_text(text)
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(text, str(script), "exec"), names)
            print(printed := output.getvalue())
        elif language == "r":
            printed = _run(shlex.join(["Rscript", "-e", text]))
        elif language == "text":
            shown.append((text, printed))
        yield from (line for each in shown if compares for line in missing(*each))


def _run(command):
    program, *words = shlex.split(command)
    if program == "patchstudy":  # in this process, which has its libraries already
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                cli.run(words)
            except SystemExit as end:
                assert not end.code, command
        printed = output.getvalue()
    else:
        installed = ["--file", ROOT / "Makefile", "--assume-old=install", "PATCHSTUDY=patchstudy"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "ARGS"))}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        words = [program, *(installed if program == "make" else []), *words]
        printed = subprocess.run(words, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"$ {command}\n{printed}")
    return printed


def missing(shown, printed):
    """The stretches between a page's ellipses that were not printed, but for spacing and a number's last digit."""
    printed = " ".join(printed.split())
    for stretch in filter(None, (" ".join(part.split()) for part in re.split("…|\n", shown))):
        pattern = f"({_NUMBER})".join(map(re.escape, re.split(_NUMBER, stretch)))
        numbers = re.findall(_NUMBER, stretch)
        if not any(all(map(_is_close, numbers, match.groups())) for match in re.finditer(pattern, printed)):
            yield stretch


def _is_close(shown, printed):
    one, other = (float(text.replace("−", "-")) for text in (shown, printed))
    return abs(one - other) <= 1.5 * 10 ** -min(3, len(shown.partition(".")[2]))
