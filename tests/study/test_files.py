"""Materials and study files as people save and type them."""

import csv
import io
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy.study.inputs.files import TextFile
from patchstudy.study.v4.kind import V4 as KIND
from support import FAMILIES, edit, ok, refused, write

SHIPPED = KIND.gather()


def parse(name, data):
    return KIND.parse(SHIPPED | {name: TextFile(SHIPPED[name].path, data)}, {})


@given(
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    case=st.sampled_from([str.upper, str.title, lambda name: name.replace("_", " ")]),
    above=st.lists(st.sampled_from([[], ["My families"], ["", "", ""]]), max_size=3),
    space=st.sampled_from(["", " ", "\u00a0"]),
    form=st.sampled_from(["NFC", "NFD"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    order=st.permutations(range(7)),
)
def test_any_way_of_saving_the_families_reads_alike(
    separator, ending, quoting, case, above, space, form, encoding, order
):
    header, *body = (line.split(",") for line in FAMILIES.splitlines())
    table = [[*map(case, header), "notes"], *([*row, "a, b; c"] for row in body[::-1]), [""] * 7]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([*above, *([space + row[index] + space for index in order] for row in table), []])
    messy = parse("families.csv", unicodedata.normalize(form, text.getvalue()).encode(encoding))
    assert messy == parse("families.csv", FAMILIES.encode())
    assert "maître d'hôtel" in [family["participant_b"] for family in messy.families]


def test_demonstrations_from_windows_read_alike():
    text = "\n" + SHIPPED["demonstrations.txt"].text.replace("\n\n", "\n\n\n").replace("\n", " \r\n")
    assert parse("demonstrations.txt", text.encode("utf-8-sig")) == KIND.built_in()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (FAMILIES.replace("warned", "Praised"), "row 5 repeats the event 'Praised' of row 3"),
        (FAMILIES.replace("soldier", "zoologist"), "row 4 has 'zoologist' as both participant_a and participant_b"),
        (FAMILIES.replace("wrestler", "boxer"), "row 4 has 'boxer' as both actor and lexical_actor"),
        (FAMILIES.replace("fought", " "), "row 4 has no verb"),
        (FAMILIES + "a,b,c,d,e,f\n", "5 families, ending at row 6"),
        (FAMILIES.replace("bus driver", "driver, tall"), "row 5 has more cells"),
        (FAMILIES.replace("baker", '"baker'), "row 3 has an unclosed quotation mark"),
        (FAMILIES.replace("verb,", "verbs,"), "no header row with the column verb"),
        (FAMILIES.encode("cp1252"), "CSV UTF-8"),
        (FAMILIES.encode("utf-16"), "CSV UTF-8"),
        (FAMILIES + "a,b,c,d,e,f\n" * 2000, "limit of 2000 rows"),
        (b" " * 5_000_001, "limit of 5 MB"),
        ("", "no header row"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_faulty_families_are_named(data, words):
    assert words in refused("dev-gate", "--model", "rehearsal", "--families", write("families.csv", data))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("fraction = 0.75", "fraction = 75", "gate.fraction = 75"),
        ("fraction = 0.75", "fractoin = 0.75", "gate.fractoin is not a setting"),
        ('"17/25"', "0.68", "a fraction in quotes"),
        ('"17/25"', "6", "run from 0 to 5"),
        ("identity = 1e-4", "identity = 1e-2", "tolerances.identity"),
        ('name = "V4"', "name = “V4”", "straight"),
        ("{verb}[,] the {first} was", "{verb}, the {first} was", "constructions.passive.sentence must mark"),
        ('region = "first"', 'region = "actor"', "site.region must follow the gap"),
        ("{event} someone", "{evnt} someone", "the column evnt"),
    ],
)
def test_a_faulty_study_names_its_key(old, new, words):
    ok("init", "study")
    edit("study/study.toml", old, new)
    assert words in refused("check", "--study", "study", "--model", "rehearsal")


def test_init_overwrites_nothing():
    ok("init", "study")
    write("study/families.csv", "mine")
    assert "already exists" in refused("init", "study")


@pytest.mark.slow
def test_accents_reach_a_terminal_that_has_only_ascii():
    command = [Path(sys.executable).with_name("patchstudy"), "check", "--model", "rehearsal"]
    command += ["--families", write("families.csv", FAMILIES)]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True)
    assert r"ma\xeetre" in shown and "All 4 families align" in shown
