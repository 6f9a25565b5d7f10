"""Tables of pairs as people save them, and each way in which a pair cannot be used."""

import csv
import hashlib
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy import study
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.text import Cell, Rule
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.table import marks
from support import MINIMAL_PAIRS, ok, refused, tiny, write

HEADER = "family,base,source,base_answer,source_answer\n"
CELLS = list(csv.reader(io.StringIO(MINIMAL_PAIRS.replace("watched the", "watched; said |x| and the"))))
CELLS[1][2:4] = [f'"Go," {cell}' for cell in CELLS[1][2:4]]


def design(text, **choices):
    return PAIRS.parse(PAIRS.gather() | {"pairs.csv": TextFile(Path("pairs.csv"), text.encode())}, choices)


def saved(cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(cells)
    return text.getvalue()


@given(
    delimiter=st.sampled_from(",;\t|"),
    lineterminator=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    habits=st.sets(st.sampled_from(["mark", "title", "capitals", "blank rows", "spaces", "blank column", "order"])),
)
def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(habits, **dialect):
    cells = [row[::-1] if "order" in habits else row[:] for row in CELLS]
    if "capitals" in habits:
        cells[0] = [name.replace("_", " ").title() for name in cells[0]]
    if "spaces" in habits:
        cells = [[f" {cell}\xa0" for cell in row] for row in cells]
    if "blank rows" in habits:
        cells = [*cells[:3], [], [""] * 7, *cells[3:], [""] * 7]
    if "title" in habits:
        cells = [["My pairs, second draft", "", ""], [], *cells]
    text = saved([[*row, ""] if "blank column" in habits else row for row in cells], **dialect)
    assert design("\ufeff" * ("mark" in habits) + text).materials == design(saved(CELLS)).materials


@given(st.lists(st.tuples(st.text("ab{}:é.", min_size=1, max_size=4), st.booleans()), min_size=1, max_size=6))
def test_a_region_ends_where_its_text_does(words):
    marked = {index for index, (word, is_marked) in enumerate(words) if is_marked and not {*"{}"} & {*word}}
    cell = " ".join(
        f"{{R{index}: {word} }}" if index in marked else word.replace("{", "{{").replace("}", "}}")
        for index, (word, _) in enumerate(words)
    )
    plain, found = [word for word, _ in words], marks.unmark(Cell(cell), Rule.DEFAULT)
    assert found.text == " ".join(plain)
    assert found.stops == {f"r{index}": len(" ".join(plain[: index + 1])) for index in marked}


@pytest.mark.parametrize(
    ("base", "source", "tokens"),
    [
        ("The guard watched the", "The baker watched the", [" guard", " baker"]),
        ("The guard paid the poet who", "The baker paid the dean who", [" poet", " dean"]),
        ("The guard left", "The guard, the poet left", [" guard", " poet"]),
    ],
)
def test_with_no_mark_the_site_is_the_end_of_what_differs(model, base, source, tokens):
    found = study.patch(
        model(), [{"base": base, "source": source, "base_answer": ".", "source_answer": " was"}], "changed@1"
    )
    assert found["site_token"].values.ravel().tolist() == tokens
    assert found["answer"].values.tolist() == [[".", " was"]]


def test_check_names_every_pair_that_cannot_be_used_and_no_stage_drops_one(model):
    faults = {
        "The {a:guard left,The {a:poet} left,was,the": "unclosed",
        "The guard,The guard ,was,the": "prompts are identical",
        "The guard,The poet,was,was": "answers are identical",
        'The guard,"The poet",was,': "no source_answer",
        "The {a:guard},The poet,was,the": "only one of its prompts marks",
        "The {a:gu}ard,The {a:poet},was,the": "runs on",
        "The {end:guard},The {end:poet},was,the": "any name but end",
        "The {a:guard} {a:left},The {a:poet},was,the": "twice",
        "The guard<eos>,The poet,was,the": "special token",
    }
    lines = ["The guard,The poet,was,the", *faults]
    flags = (
        "--model",
        model(),
        "--pairs",
        write("p.csv", HEADER + "".join(f"f{n},{line}\n" for n, line in enumerate(lines))),
    )
    for command in ("check", "dev-gate"):
        heading, *named = refused(command, *flags).strip().splitlines()
        assert "9 of 10 pairs" in heading
        for number, (line, fault) in enumerate(zip(named, faults.values(), strict=True), 1):
            assert f"row {number + 2} (pair {number}, f{number})" in line and fault in line
    assert not Path("runs").exists()


def test_a_join_that_cannot_be_parted_is_named(tmp_path):
    tokenizer = tiny.word_tokenizer(["Go now. Stop?! Wait? then"], r"\?!| ?\w+|\W")  # it has no ! by itself
    folder = tiny.save(tiny.build("llama"), tmp_path / "joined", tokenizer)
    with pytest.raises(study.Refusal, match=r"pair 0.*a token spans the join"):
        study.patch(
            folder, [{"base": "Go Stop?", "source": "Go Wait", "base_answer": "!", "source_answer": "."}], "end@0"
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + 'a,"Go" he said,x,y,z\n', "goes on after its closing one"),
        (HEADER + 'a,"Go,x,y,z\nb,w,x,y,z\n', "unclosed quotation mark"),
        (HEADER.replace("\n", ",c\n") + 'a,w,x,y,z,"so\nb,v,x,y,z,far\n', "row 2 has an unclosed quotation mark"),
        (HEADER + "a,When he left, he,x,y,z\n", "more cells than the header"),
        (HEADER + "Key,w,x,y,z\nkey,v,x,y,z\n", "spell them alike"),
        ("split," + HEADER + "dev,a,w,x,y,z\ntest,a,v,x,y,z\n", "one side of the split"),
        (HEADER.replace("source,", "src,") + "a,w,x,y,z\n", "no column source, but has src"),
        (HEADER + "a,w,x,y,z\n" * 20_001, "over the limit of 20000 rows"),
    ],
    ids=lambda value: value[:30],
)
def test_an_ambiguous_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(study.Refusal, match=cause):
        design(text)


def test_families_split_by_their_hash_unless_the_table_says():
    names = [f"family {number}" for number in range(8)]
    found = design(HEADER + "".join(f"{name},{name} a,b,c,d\n" for name in names))
    ordered = sorted(names, key=lambda name: hashlib.sha256(f"pairs:{name}".encode()).hexdigest())
    assert {pair.family for pair in found.side("development")} == set(ordered[:4])
    given = dict(zip(ordered, ["Confirmation", "train", "test"], strict=False))
    found = design("split," + HEADER + "".join(f"{given.get(name, '')},{name},{name} a,b,c,d\n" for name in names))
    assert [found.sides[name] for name in ordered[:3]] == ["confirmation", "train", "confirmation"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_study_has_48_families_and_nothing_to_disclose(name):
    found = PAIRS.parse(PAIRS.gather(BUILT_IN[name]), {})
    assert len(found.sides) >= 48 and not any(pair.fault for pair in found.table) and not PAIRS.deviations(found)


def test_causalgyms_files(model):
    def example(task, one, other):
        spans = [["<|endoftext|>The", f" {word}", "", " left"] for word in (one, other)]
        fields = {"base": spans[0], "src": spans[1], "base_type": one, "src_type": other, "task": task}
        return fields | {"base_label": f" {one}", "src_label": f" {other}"}

    Path("gym").mkdir()
    for name, words in {"train": ("dean", "poet"), "dev": ("guard", "baker"), "test": ("pilot", "boxer")}.items():
        write(
            f"gym/{name}.json",
            json.dumps([example("one", *words), example("one", *words[::-1]), example("two", *words)]),
        )
    run = study.map_sites(study.dev_gate(model=model(), pairs="gym", construction="One"))
    found = run["map"]
    assert found["pair"].values.tolist() == [3, 4] and len(set(found["family"].values)) == 1
    assert found["region"].values.tolist() == ["span0", "span1", "span3", "end"]
    assert found["site_position"].sel(region="span0").values.tolist() == [[1, 1]] * 2  # after one BOS
    assert found["base_type"].values.tolist() == ["guard", "baker"]
    assert "audit passed" in ok("audit", run.path)
    write("gym/dev.json", '[{"base": "The guard"}]')
    assert "dev.json is not a list of CausalGym's examples" in refused("check", "--pairs", "gym", "--model", model())
