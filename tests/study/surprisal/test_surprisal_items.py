"""The field's files, and suites' predictions."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from patchstudy import analysis, study
from patchstudy.analysis.surprisal import predictions
from patchstudy.study.inputs.text import Rule
from patchstudy.study.surprisal.kind import SURPRISAL, with_layout
from patchstudy.study.surprisal.text import of_regions
from support import PAIRS, Page, ok, outside, tiny, write

TEXTS = ["The guard left, at last.", 'The poet said "go" again.']
HEADER = PAIRS.splitlines(True)[0]


def read(text, name="items.csv", **choices):
    file = write(name, text) if isinstance(text, str) else text
    return SURPRISAL.parse(SURPRISAL.gather(given={"items": file}), SURPRISAL.settled(with_layout(file, choices))).items


def texts(*arguments, **choices):
    return [each.sentence.text for each in read(*arguments, **choices).texts]


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


BY_WORD = [(word, place, item) for item, text in enumerate(TEXTS) for place, word in enumerate(text.split(), 1)]
REGIONS = [["The guard", "left", ",", "at last."], ["The poet", 'said "go', '"', "again."]]
LONG = [(item, "a", number, region) for item, row in enumerate(REGIONS) for number, region in enumerate(row, 1)]


@pytest.mark.parametrize(
    ("name", "text", "choices"),
    [
        ("a.txt", "\ufeff" + "\r\n\r\n".join(TEXTS), {}),
        ("a.csv", "\n".join(TEXTS), {"lines": True}),
        ("a.csv", table([["Sentence"], *zip(TEXTS)]), {}),
        ("a.txt", "\n".join(["sentence", *TEXTS]), {}),
        (
            "a.csv",
            table([["Pilot"], [], ["id", "Sentence", "", ""], *enumerate(TEXTS), [], ["A note"]], delimiter=";"),
            {},
        ),
        ("a.tsv", table([["id", "text"], *enumerate(TEXTS)], delimiter="\t"), {}),
        ("a.tsv", table([["id", "text"], *enumerate(TEXTS)], delimiter="\t", quoting=csv.QUOTE_ALL), {}),
        ("a.csv", table([["Good", "Bad"], TEXTS]), {"sentence_column": ["good", "BAD"]}),
        ("a.tok", "word\tzone\titem\n" + "".join(f"{w}\t{p}\t{t}\n" for w, p, t in BY_WORD), {}),
        ("a.csv", table([["word", "zone", "item"], *sorted(BY_WORD, key=lambda row: (row[2], -row[1]))]), {}),
        ("a.csv", table([["form", "n", "doc"], *BY_WORD]), {"word_column": ["form"], "group_column": ["doc"]}),
        ("a.csv", table([["r1", "r2", "r3", "r10"], *REGIONS]), {}),
        ("a.csv", table([[*"ABCD"], *REGIONS]), {"region_column": [*"ABCD"]}),
        ("a.csv", table([["item_number", "condition_name", "region_number", "content"], *LONG]), {}),
        ("a.jsonl", json.dumps({"sentence_good": TEXTS[0], "sentence_bad": TEXTS[1]}), {}),
        ("a.txt", 'The gu\xadard \u200eleft, at\x07 last.\nThe poet\u2060 said "go"\xa0again.', {}),
    ],
    ids=range(16),
)
def test_each_kind_of_file_gives_the_same_texts(name, text, choices):
    assert texts(text, name, **choices) == TEXTS


def test_a_workbook_reads_as_its_table_for_any_kind_of_study(model):
    pd.read_csv(io.StringIO(PAIRS)).to_excel(book := write("items.xlsx", b""), index=False, startrow=2)
    assert [each.sentence for each in read(book).texts] == [each.sentence for each in read(PAIRS).texts]
    with pd.ExcelWriter(book) as writer:
        for name in ("one", "two"):
            pd.DataFrame({"sentence": TEXTS}).to_excel(writer, sheet_name=name)
    with pytest.raises(study.Refusal, match="has: one, two"):
        study.check(model=model(), pairs=book)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "id,stim\n1,The guard left.", "'id,stim'. Name the columns:\n  --sentence-column"),
        ("a.txt", "id\tstim\n1\tThe guard left.", "--lines"),
        ("a.csv", "token,n,doc\nThe,1,a\nword,2,a\nleft,3,a", "'token,n,doc'"),
        ("a.csv", "sentence,word\nThe guard left.,left", "could be in word or sentence"),
        ("a.csv", "word,doc\nThe,a", "which text each word is in"),
        ("a.csv", "word,zone,item\nThe,1,a\nThe,1,a", "rows 2 and 3 are both word 1 of item a"),
        ("a.csv", "word,zone,item\nThe,1,a\nTotal,1,", "row 3 has no item"),
        ("a.csv", "item,condition,region,content\n1,a,1,A\n1,a,2,b\n2,a,1,A", "item 2, a, needs a row for each"),
        ("a.csv", "word,item\nThe,A\nguard,a", "spell them alike"),
        ("a.csv", "word,item\nThe,a\nA,b\nguard,a", "do not stand together"),
        ("a.csv", "sentence,id\nThe guard left.,1\n\nSource: ours,", "row 4 looks like a note"),
        ("a.csv", 'id,sentence\n1,"Go," she said.', "goes on after its closing one"),
        ("a.csv", HEADER + "1,NPZ,It fell down.,It fell down.,fell", "row 2: the two sentences are identical"),
        ("a.jsonl", '{"sentence": "A"}\n{"sentence": ', "line 2 is not valid JSON"),
        ("a.xlsx", "not a workbook", "not an Excel workbook"),
        ("a.txt", "a\n" * 100_001, "limit of 100,000"),
    ],
    ids=range(16),
)
def test_an_unclear_file_is_refused_with_its_cause(name, text, words):
    with pytest.raises(study.Refusal) as refusal:
        read(text, name)
    assert words in str(refusal.value)


def test_prose_is_never_taken_for_a_table_and_quotation_marks_stay():
    prose = ["Word, as they say, spreads.", "text", '"Go," she said, "at 1,000 feet."', "Item; condition; sentence"]
    assert texts("\n".join(prose), "a.txt") == prose
    for sentences in (['"Go," she said.', "A b"], ['"Go home."', "A b"], ['"Go', 'on."'], ['"Go, now."', "A, b"]):
        rows = [("id", "sentence"), *enumerate(sentences)]
        assert texts("".join(f"{number}\t{text}\n" for number, text in rows)) == sentences


@pytest.mark.parametrize(
    ("one", "other", "word", "compared"),
    [
        ("He ate it didn’t cool.", "He ate, it didn’t cool.", "didn't", "didn’t"),
        ("He read it fell—and broke.", "He read, it fell—and broke.", "fell", "fell"),
        ("猫が食べた魚が落ちた。", "猫が食べた、魚が落ちた。", "落ちた", "落ちた"),
        ("He read it fell.", "He read, it fell.", "Fell", "fell."),
        ("He read it fell.", "He read, it fell, sadly.", "fell", "fell"),
        ("A fellow fell-walker fell.", "A fellow, fell-walker fell.", "fell", "fell."),
        ("He left it left us.", "He left, it left us.", "left us", "left"),
    ],
)
def test_the_disambiguator_is_found(one, other, word, compared):
    found = read(HEADER + table([[1, "NPZ", one, other, word], [], ["A note"]]))
    assert [each.sentence.text[slice(*each.sentence.critical)] for each in found.texts] == [compared] * 2


@pytest.mark.parametrize(
    "text",
    [
        "The nurse|'s| dog| did|n’t| go|.",
        'He said| "|no|"|,| twice',
        "A (|grey|)| .38| gun",
        "猫が|落ちた|。",
        "a| 'twig'| -| well-|fed| boys|'| cat",
        "고양이가| 잤다",
    ],
)
def test_regions_join_into_natural_text(text):
    assert of_regions([*map(str.strip, text.split("|"))], Rule.DEFAULT).text == text.replace("|", "")


def suite(metric="sum", formulas=(), items=6):
    def condition(name, item):
        regions = ["The poet", "" if name == "bare" else ",", f"left {item} ag", "'s"]
        return {
            "condition_name": name,
            "regions": [{"region_number": n, "content": c} for n, c in enumerate(regions, 1)],
        }

    found = [{"item_number": n, "conditions": [condition("bare", n), condition("comma", n)]} for n in range(items)]
    published = {"meta": {"name": "s", "metric": metric}, "region_meta": dict(enumerate("ABCD", 1)), "items": found}
    return write(f"{metric}.json", json.dumps(published | {"predictions": [*formulas]}))


def test_a_suites_metric_and_predictions_are_used(model):
    loaded = study.load_model(model())
    early = {"region_number": 3, "l_operand": "bare", "r_operand": "comma", "relation": "lessthan"}
    formulas = [{"type": "formula", "formula": "(*;%comma%) > (*;%bare%)"}, early, "__import__('os').mkdir('x')"]
    run = study.run_surprisal(model=loaded, items=suite(formulas=formulas))
    found, page = run["surprisal"], Page(run.path)
    bare, comma = found["region_surprisal"].transpose("condition", "region", "item").values
    expected = np.array([comma.sum(axis=0) > bare.sum(axis=0), bare[2] < comma[2]])
    np.testing.assert_array_equal(found["prediction_holds"], expected)
    assert (
        f"predictions held {expected.all(axis=0).mean():.2f}" in page.first
        and "rediction 3 was not evaluated" in page.first
    )
    means = study.run_surprisal(model=loaded, items=suite("mean"))
    tokens = analysis.word_table(found).query("text == 0 and region == 'A'")["tokens"].sum()
    assert means["surprisal"]["region_surprisal"][0, 0, 0] == pytest.approx(bare[0, 0] / tokens)
    assert "audit passed" in ok("audit", means.path) and means["surprisal"]["region_surprisal"][0, 0, 1].isnull()
    with pytest.raises(study.Refusal, match="its metric is 'mode'"):
        read(suite("mode"))


_BITS = np.random.default_rng(0).integers(0, 4, (2, 3, 20)).astype(float)
_regions = st.tuples(st.integers(0, 1), st.integers(0, 2)).map(lambda at: (f"({at[1] + 1};%c{at[0]}%)", _BITS[at]))
_OPERATORS = {
    "+": np.add,
    "-": np.subtract,
    "<": np.less,
    ">": np.greater,
    "=": np.equal,
    "&": np.logical_and,
    "|": np.logical_or,
}


def _combined(left, symbols, right):
    """Only the right side has brackets, so the left tests that operators bind from the left."""

    def combine(drawn):
        (left_formula, left_value), symbol, (right_formula, right_value) = drawn
        return f"{left_formula} {symbol} [{right_formula}]", _OPERATORS[symbol](left_value, right_value)

    return st.tuples(left, st.sampled_from(symbols), right).map(combine)


_sums = st.recursive(
    _regions | st.just(("1.5", np.full(20, 1.5))), lambda inner: _combined(inner, "+-", inner), max_leaves=4
)
_whole = _combined(_sums, "=", _sums) | _combined(
    _sums, "<>", _sums.map(lambda term: (f"{term[0]} + .25", term[1] + 0.25))
)


@given(st.recursive(_whole, lambda inner: _combined(inner, "&|", inner), max_leaves=4))
def test_any_formula_has_its_plain_value_in_bits(case):
    nats = xr.DataArray(_BITS * np.log(2), {"condition": ["c0", "c1"]}, ["condition", "region", "item"])
    np.testing.assert_array_equal(predictions.holds(case[0], nats), case[1])


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("(1;%a%)", "compares nothing"),
        ("(3;%a%) > 1", "no region 3"),
        ("(1;%b%) > 1", "no condition"),
        ("1 & 2", "a comparison"),
        ("1 >", "no formula"),
        ("[" * 2_000 + "1>0" + "]" * 2_000, "None"),
    ],
    ids=range(6),
)
def test_a_faulty_formula_is_named(formula, cause):
    assert cause in str(predictions.fault(formula, ["a"], 2))


def test_accuracy_on_minimal_pairs_and_the_files_own_columns(model):
    pairs = [(f"The poet {n} left.", f"The {n} poet left.", "ab"[n % 2]) for n in range(9)] + [("A b", "A b", "a")]
    lines = (
        json.dumps({"sentence_good": a, "sentence_bad": b, "UID": uid, "text": "007", "n": -1, "story": "a" * 1_001})
        for a, b, uid in pairs
    )
    run = study.run_surprisal(model=model(), items=write("pairs.jsonl", "\n".join(lines)))
    words = analysis.word_table(run["surprisal"])
    totals = words.groupby("text")["surprisal"].sum().to_numpy().reshape(-1, 2)
    expected = pd.Series(totals[:, 0] < totals[:, 1]).groupby([uid for *_, uid in pairs]).mean()
    assert run["surprisal"]["paradigm_mean"].to_series().to_dict() == expected.to_dict()
    assert (
        (words["column_text"][0], words["n"][0]) == ("007", -1)
        and "story" not in words
        and "identical" in Page(run.path).first
    )


def test_a_token_across_two_regions_is_parted_and_named():
    regions = write("regions.csv", "r1,r2\nThe poet did,n't go.\nThe poet,left.")
    tokenizer = tiny.word_tokenizer(["The poet didn't go. left. did", "n't"])
    folder = tiny.save(tiny.build("llama", vocab_size=len(tokenizer)), regions.with_name("model"), tokenizer)
    run = study.run_surprisal(model=folder, items=regions)
    assert (
        run["surprisal"]["tokens"].values.tolist() == [1, 1, 4, 2, 1, 1, 2]
        and "sees them: row 2." in Page(run.path).first
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("sap/items_AttachmentAmbiguity.csv", 72),
        ("blimp/distractor_agreement_relational_noun.jsonl", 400),
        ("naturalstories/all_stories.tok", 2),
    ],
)
def test_published_files_are_read_as_they_are(name, count):
    found = read(outside(name))
    assert len(found.texts) == count and not found.notes
    if "stories" in name:
        words = pd.read_csv(outside(name), sep="\t", quoting=csv.QUOTE_NONE).groupby("item")["word"].agg(" ".join)
        assert [each.sentence.text for each in found.texts] == words.tolist()
