"""Input past a limit is refused by name, and Ctrl-C never shows a traceback."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import edit, ok, refused, write


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ('agent = "' + "Who " * 1_000_000 + '"', "limit of 200 KB"),
        ('agent = "' + "Who " * 10_000 + '"', "questions.agent is over the limit of 10,000 characters"),
        ("a." * 50_000 + "a = 1", "nested past the limit of 100"),
        ("[" + '"a" . ' * 20_000 + "a]", "nested past the limit of 100"),
        ("a = " + "[\n" * 5_000 + "]\n" * 5_000, "nested past the limit of 100"),
        ("a = " + "{a = " * 150 + "1" + "}" * 150, "nested past the limit of 100"),
        ("a = " + "9" * 5_000, "not valid TOML"),
    ],
    ids=["size", "text", "dotted key", "dotted table", "lists", "tables", "number"],
)
def test_a_study_file_past_a_limit(new, words):
    ok("init", "study")
    edit("study/study.toml", 'agent = "Who {event} someone?"', new)
    assert words in refused("check", "--study", "study", "--model", "rehearsal")


def test_a_template_that_swells_past_the_limit():
    ok("init", "study")
    edit("study/study.toml", "Who was {event}?", "{verb}" * 1_500)
    edit("study/families.csv", "watched", "watched " * 60)
    assert "limit of 50,000 characters" in refused("check", "--study", "study", "--model", "rehearsal")


def test_deeply_nested_json(passed):
    deep = '{"a":' * 100_000
    assert "nested past the limit" in refused("surprisal", "--model", "rehearsal", "--items", write("suite.json", deep))
    ok("amend", passed, "child", "--reason", "why")
    write("child/lineage.json", deep)
    assert "lineage.json is damaged" in refused("check", "--study", "child", "--model", "rehearsal")
    write(passed / "record.json", deep)
    assert "record.json is missing or damaged" in refused("audit", passed)


@pytest.mark.parametrize("module", ["typer", "xarray", "torch._C"])
def test_ctrl_c_while_a_library_loads(module):
    program = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupt:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupt())
sys.argv = ["patchstudy", "dev-gate", "--model", "rehearsal"]
runpy.run_path({str(Path(sys.executable).with_name("patchstudy"))!r}, run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (130, 1) and "Interrupted" in done.stderr, done.stderr
