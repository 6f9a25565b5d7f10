"""Run the command as a user does, and edit files as a user might."""

import csv
import html.parser
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import xarray as xr
from typer.testing import CliRunner

from patchstudy.study.cli import app

ROOT = Path(__file__).parents[2]
V4, ADDRESS = ROOT / "study" / "v4", ROOT / "study" / "address"
REHEARSAL = V4 / "rehearsal"
CONSTRUCTIONS = ["active", "passive", "object_relative", "passive_relative"]

# Names of several words and tokens, and two actors of unequal length.
FAMILIES = """event,participant_a,participant_b,verb,actor,lexical_actor
assisted,chief surgeon,dentist,watched,guard,night watchman
praised,baker,maître d'hôtel,served,old waiter,servant
followed,zoologist,soldier,fought,boxer,wrestler
warned,pilot,bus driver,phoned,manager,director
"""
PAIRS = """item,construction,ambiguous,unambiguous,disambiguator
a,NPZ,While the guard watched the surgeon left the room.,"While the guard watched, the surgeon left the room.",left
b,NPZ,As the boxer fought the zoologist vanished again.,"As the boxer fought, the zoologist vanished again.",vanished
c,NPZ,While the dean paid the poet smiled at us.,"While the dean paid, the singer smiled at us.",smiled
a,MVRR,The pilot sent the file smiled at last.,The pilot who was sent the file smiled at last.,smiled
d,MVRR,The baker paid the fee left the shop.,The baker who was paid the fee left the shop.,left
"""
# Prompts of equal and of unequal length, answers of one token and of several, and families that lack a construction.
MINIMAL_PAIRS = """family,construction,base,source,base_answer,source_answer,note
guard,short,The {subject:guard} watched the {other:poet},The {subject:baker} watched the {other:poet},surgeon,dentist,a
guard,long,The {subject:guard} who paid the {other:dean} left,The {subject:zoologists} paid the {other:dean},is,are,b
pilot,short,The {subject:pilot} phoned the {other:sailor},The {subject:boxer} phoned the {other:sailor},singer,dancer,c
pilot,long,The {subject:pilot} was by the {other:dean},The {subject:bus drivers} by the {other:poet} left,was,had been,d
poet,short,The {subject:poet} served the {other:dean},The {subject:banker} served the {other:dean},baker,butcher,e
poet,long,The {subject:poet} whom the {other:dean} fought,The {subject:maître d'hôtel} fought the {other:dean},hid,ran,f
dean,short,The {subject:dean} filmed the {other:owner},The {subject:scholar} filmed the {other:owner},pilot,driver,g
dean,long,The {subject:dean} by the {other:owner} left,The {subject:night watchman} by the {other:owner},sat,stood,h
boxer,short,The {subject:boxer} paid the {other:client},The {subject:farmer} paid the {other:client},poet,novelist,i
boxer,short,The {subject:boxer} paid the {other:pupil},The {subject:farmer} paid the {other:pupil},poet,novelist,j
boxer,long,The {subject:boxer} by the {other:dean} left,The {subject:boxers} by the {other:dean} left,was,were,l
cousin,long,The {subject:cousin} of the {other:dean} left,The {subject:two cousins} of the {other:dean} left,was,were,k
"""
# Each pair's prompts have as many tokens in the tiny models' tokenizer.
EQUAL_PAIRS = """family,base,source,base_answer,source_answer
guard,The {subject:old guard} paid the dean,The {subject:old baker} paid the dean,surgeon,dentist
pilot,The {subject:bus pilot} paid the client,The {subject:bus boxer} paid the client,was,had been
poet,The {subject:tall poet} served the owner,The {subject:tall dean} served the owner,is,are
owner,The {subject:wet owner} phoned the poet,The {subject:wet pupil} phoned the poet,singer,dancer
"""

HYPOTHESES = """
[hypotheses.moves]
statement = "The patch moves the answer."
contrast = "overall"
direction = "Positive"

[hypotheses.alike]
contrast = "difference"
estimate = "cross_minus_random"
direction = "negative"
smallest_effect = 500
"""


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def ok(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def refused(*arguments):
    """The one message of a command that must fail."""
    result = invoke(*arguments)
    assert result.exit_code != 0, result.stdout
    _, message = result.stderr.split("patchstudy: ")
    assert "Traceback" not in message and "Unexpected" not in message, message
    return message


def engine_for(folder, device="cpu"):
    from patchstudy.traces.backends.local import Local
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import read_checkpoint
    from patchstudy.traces.models.source import resolve

    checkpoint = read_checkpoint(resolve(str(folder)))
    return Engine(checkpoint, Local.load(checkpoint, device))


# The components that `reference.hook` knows. Patterns and units have references of their own.
STATES = ["embedding", "q", "k", "v", "head", "attention", "mlp", "residual"]


def places_in(checkpoint, layer):
    """Each component that a model has in this block, at its last head."""
    from patchstudy.traces.job.sites import Site

    has = dict.fromkeys(STATES, checkpoint.heads) | {"residual": True, "mlp": checkpoint.has_mlp}
    has["embedding"] = layer == 0 and checkpoint.embedding_width
    heads = {part: checkpoint.heads_at(Site(layer, (), part)) for part in STATES if has[part]}
    return [Site(layer, (), part, count - 1) for part, count in heads.items() if count]


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name).resolve()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def append(path, text):
    write(path, Path(path).read_text() + text)


def small_study(folder, construction="active"):
    """V4 with one construction and four families, which the rehearsal model passes."""
    ok("init", folder)
    file, others = Path(folder, "study.toml"), "|".join({*CONSTRUCTIONS} - {construction})
    dropped = rf"^({others}|event_subject|semantic_agent|construction_interaction)\..*\n|^counterfactual.*\n"
    text = re.sub(dropped, "", file.read_text(), flags=re.M)
    file.write_text(re.sub(r"\{ active = .*\}", f"{{ {construction} = 1 }}", text))
    set_families(folder, range(4))
    return folder


def tiny_study(folder, families=4):
    """The same with one demonstration, for tests that need a V4 run and not its numbers."""
    small_study(folder)
    write(Path(folder, "demonstrations.txt"), (V4 / "demonstrations.txt").read_text().split("\n\n")[0])
    set_families(folder, range(families))
    return folder


def pairs_study(folder="study", table=MINIMAL_PAIRS):
    """With a gate that a model of random weights passes."""
    ok("init", folder, "--study", "pairs")
    write(Path(folder, "pairs.csv"), table)
    edit(Path(folder, "study.toml"), "fraction = 0.75", "fraction = 0.1")
    edit(Path(folder, "study.toml"), "# difference = { one_construction = 1, another", "difference = { short = 1, long")
    return folder


def set_families(folder, numbers):
    """Some of the shipped families. Gives their events."""
    header, *lines = (V4 / "families.csv").read_text().splitlines(keepends=True)
    write(Path(folder, "families.csv"), header + "".join(lines[number] for number in numbers))
    return [lines[number].split(",")[0] for number in numbers]


def set_site(folder, layer):
    file = Path(folder, "study.toml")
    file.write_text(re.sub(r"^layer = .*", f"layer = {layer}", file.read_text(), flags=re.M))


def stored_runs(version, folder="."):
    """Written by the first release of that format. Never write them again: add a file for each new version."""
    shutil.unpack_archive(ROOT / "tests" / "data" / f"format-{version}.tar.xz", folder, filter="data")


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def rows(text):
    return list(csv.DictReader(text.splitlines()))


def load(run, name):
    return xr.load_dataset(Path(run) / f"{name}.nc")


def events(run, kind=None):
    found = [json.loads(line) for line in (Path(run) / "history.jsonl").read_text().splitlines()]
    return [event for event in found if kind in (None, event["event"])]


def outcomes(run):
    return [event["outcome"] for event in events(run, "ended")]


def fail_on_call(patch, owner, name, number, error):
    function, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(args)
        if len(calls) in number:
            error()
        return function(*args, **kwargs)

    patch.setattr(owner, name, failing)
    return calls


def throw(error):
    def call():
        raise error

    return call


def outside(name):
    """Other people's data, which this repository may not hold."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return path


def install(requirement, folder):
    """The command of a new environment that has this environment's libraries, but not the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = Path(folder) / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", requirement]
    subprocess.run(pip, check=True)
    [packages] = Path(folder).glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return python.with_name("patchstudy")


class Page(html.parser.HTMLParser):
    """A report. `first` is the text of its first screen."""

    def __init__(self, run=None, file=None):
        super().__init__()
        self.tags, self.links, self.text, self.first = [], [], "", None
        if run:
            ok("report", run)
        self.feed(re.sub("<head>.*</head>", "", Path(file or Path(run) / "report.html").read_text(), flags=re.S))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_endtag(self, tag):
        if tag == "header":
            self.first = " ".join(self.text.split())

    def handle_data(self, data):
        self.text += data
