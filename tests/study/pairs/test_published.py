"""Sets of answers, token ids, and tables in other people's layouts."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy import study
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.pairs.design import TABLE
from patchstudy.study.pairs.kind import PAIRS, table_of
from patchstudy.study.pairs.table import published, token_ids
from patchstudy.study.pairs.table.rows import read_pairs
from support import ok, outside, refused, tiny, write

GPT2 = "openai-community/gpt2"
PROMPTS = {"base": "The guard paid the poet", "source": "The baker paid the poet"}


def read(**cells):
    [pair] = read_pairs(table_of([PROMPTS | cells])).pairs
    return pair


def design_of(name, text):
    files = PAIRS.gather(given={TABLE: write(name, text)})
    return PAIRS.parse(files, PAIRS.implied(files))


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    "cell", ["is|was", "is | was", "['is', 'was']", '["is", " was"]', "('is', \"was\",)", ["is", "was"], "is|was|is"]
)
def test_each_way_to_write_a_set_gives_the_same_members(cell):
    assert read(base_answers=cell, source_answer="are").answers["base"].members == (" is", " was")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("['is' 'was']", "a list that cannot be read"),
        ('c("is", "was")', "a list that cannot be read"),
        ("is||was", "an empty answer"),
        ("[]", "an empty answer"),
        ("is|are", "overlap, in ' are'"),
    ],
)
def test_a_set_that_is_unclear_is_a_fault(cell, words):
    assert words in read(base_answers=cell, source_answer="are").fault


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *(("base_answer", cell) for cell in ("is|was", "is | was", "is/was")),
        *(("base_answers", cell) for cell in ("is,was", "is, was", "is; was", "is/was", "is\nwas")),
    ],
)
def test_what_may_be_a_set_or_one_answer_is_refused_with_both_readings(column, cell):
    fault = read(**{column: cell, "source_answer": "are"}).fault
    as_a_set, as_one = re.search("write (.*) for the set, or (.*) for the one", fault).groups()
    assert read(**{column: as_a_set, "source_answer": "are"}).answers["base"].members == (" is", " was")
    assert read(**{column: as_one, "source_answer": "are"}).answers["base"].members == (f" {cell}",)


@pytest.mark.parametrize("cell", ["318", "1/2", "Paris, France", "had been"])
def test_what_is_plainly_one_answer_stays_one(cell):
    assert read(base_answer=cell, source_answer="are", source_answer_idx="7").answers["base"].members == (f" {cell}",)


@pytest.mark.parametrize(
    ("cell", "ids"), [("14235", (14235,)), ("14235.0", (14235,)), ("[14,235]", (14, 235)), ("14|235", (14, 235))]
)
def test_each_way_to_write_token_ids_gives_them(cell, ids):
    assert read(base_answer_idx=cell, source_answer_idx="7").answers["base"].ids == ids


@pytest.mark.parametrize(
    ("cell", "words"),
    [("14,235", "write 14235 or [14,235]"), ("14.000", "not a token id"), ("14 235", "not a token id")],
)
def test_a_token_id_with_a_separator_of_thousands_is_a_fault(cell, words):
    assert words in read(base_answer_idx=cell, source_answer_idx="7").fault


def test_a_member_that_begins_another_is_refused(model):
    with pytest.raises(study.Refusal, match=r"row 2 .* ' was' begins ' was by'"):
        study.patch(model(), [PROMPTS | {"base_answers": "was|was by", "source_answers": "poet"}], "end@1")


def test_token_ids_are_decoded_only_where_the_tokenizer_is_shown_to_be_theirs(model):
    guard, baker, dean, pilot = (
        tiny.rehearsal_tokenizer().encode(f" {word}")[-1] for word in ("guard", "baker", "dean", "pilot")
    )

    def patch(base, source, **more):
        return study.patch(model(), [PROMPTS | {"base_answer_idx": base, "source_answer_idx": source} | more], "end@1")

    as_text = study.patch(model(), [PROMPTS | {"base_answer": "guard", "source_answer": "baker"}], "end@1")
    in_the_prompts = patch(guard, baker)
    assert in_the_prompts["log_odds"].equals(as_text["log_odds"]) and in_the_prompts["answer"].equals(as_text["answer"])
    for shown in ({"base_answer_text": "dean", "source_answer_text": "pilots"}, {"idx_tokenizer": "llama"}):
        assert patch(dean, pilot, **shown)["answer"].values.tolist() == [[" dean", " pilot"]]
    for source, more, words in [
        (pilot, {}, "nothing shows that its id"),
        (pilot, {"idx_tokenizer": "gpt2"}, "those of gpt2"),
        (pilot, {"base_answer_text": "guard", "source_answer_text": "dean"}, "and not of 'dean'"),
        (50_000, {}, "has no token 50000"),
    ]:
        with pytest.raises(study.Refusal, match=words):
            patch(guard, source, **more)


def test_each_published_layout_is_read_exactly():
    [eap] = design_of(
        "a.csv", ',clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n7," a {b}",c,d,1,"2"\n'
    ).table
    assert (eap.prompts["base"].text, eap.prompts["source"].text, eap.answers["source"].ids) == (" a {b}", "c", (2,))
    example = {
        "clean_prefix": "a",
        "patch_prefix": "b",
        "clean_answer": "x",
        "patch_answer": " y",
        "case": "plural_singular",
    }
    [features] = design_of("b.json", lines(example)).table
    assert [*map(str, features.answers.values())] == ["x", " y"] and features.others["base_type"] == "plural"
    example = {"clean": "to 13", "corrupt": "to 12", "answers": ["64", "65"], "wrong_answers": ["00", "01"]}
    auto = design_of("c.json", json.dumps({"prompts": [example]}, indent=2))
    assert auto.table[0].answers["source"].members == ("00", "01") and auto.directions == ["source_to_base"]

    blimp = {"sentence_good": "", "UID": "number"}
    one = {
        "one_prefix_method": True,
        "one_prefix_prefix": "A dog",
        "one_prefix_word_good": "is",
        "one_prefix_word_bad": "are",
    }
    two = {
        "two_prefix_method": True,
        "two_prefix_prefix_good": "this",
        "two_prefix_prefix_bad": "these",
        "two_prefix_word": " dog",
    }
    assert design_of("d.jsonl", lines(blimp | one)).conditions == ["base"]
    [pair] = design_of("e.jsonl", lines(blimp | two)).table
    assert (pair.prompts["source"].text, str(pair.answers["answer"]), pair.construction) == ("this", " dog", "number")
    for text, words in [
        (lines(blimp | one, blimp | two), "mixes"),
        (lines(blimp), "surprisal"),
        ('{"a": ', "not valid JSON"),
    ]:
        assert words in refused("check", "--pairs", write("f.jsonl", text), "--model", "rehearsal")


nouns = st.sampled_from(["cat", "dog", "hen", "owl", "pig", "ram"])


@given(st.lists(st.tuples(nouns, nouns, st.sampled_from(["ran", "sat", "hid"])), min_size=1, max_size=8), st.randoms())
def test_derived_families_keep_repeated_material_together_in_any_order(examples, rng):
    def families(some):
        records = [
            {
                "clean_prefix": f"The {one} {verb}",
                "patch_prefix": f"The {other}s {verb}",
                "clean_answer": " a",
                "patch_answer": " b",
            }
            for one, other, verb in some
        ]
        pairs = read_pairs(published.converted(TextFile(Path("a.json"), lines(*records).encode()))).pairs
        return dict(zip(some, (pair.family for pair in pairs), strict=True))

    found = families(examples)
    assert families(rng.sample(examples, len(examples))) == found
    for first in examples:
        for second in examples:
            if first[:2] == second[:2] or first[::2] == second[::2] or first[1:] == second[1:]:
                assert found[first] == found[second]
    if len({example[:1] for example in examples}) == len({example[1] for example in examples}) == len(examples):
        assert len(set(found.values())) == len(examples)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "pairs/auto-circuit-greaterthan.json",
        "pairs/eap-fact-retrieval-comma.csv",
        "pairs/eap-hypernymy-comma.csv",
        "pairs/eap-ioi.csv",
        "pairs/feature-circuits-nounpp.json",
        "blimp/determiner_noun_agreement_2.jsonl",
        "blimp/distractor_agreement_relational_noun.jsonl",
    ],
)
def test_each_published_file_reaches_a_gate(name):
    shown = ok("dev-gate", "--run", "run", "--pairs", outside(name), "--model", GPT2)
    assert "The file has no families, so they were derived" in shown and "audit passed" in ok("audit", "run")


@pytest.mark.slow
def test_the_cases_of_sets_ids_and_layouts_give_their_right_values():
    cases = outside("../cases/text")
    loaded = study.load_model("distilbert/distilgpt2")
    for name in ("answer_lists", "answer_token_ids", "layout_eap", "layout_auto_circuit", "layout_feature_circuits"):
        found = study.patch(loaded, next((cases / name).glob("pairs.*")), "end@4")
        right = pd.DataFrame(json.loads((cases / name / "right.json").read_text())["right"])
        assert found["margin"].sel(condition="base").values == pytest.approx(right["base_margin"], abs=2e-4)
        effects = found["log_odds"].sel(kind="cross")
        assert effects.values == pytest.approx(right[effects["direction"].values].values, abs=2e-4)
        assert effects.sizes["direction"] == 2
    logp = study.patch(loaded, cases / "one_answer/pairs.csv", "end@4")["baseline_logp"].values.ravel()
    assert logp == pytest.approx(
        [*json.loads((cases / "one_answer/right.json").read_text())["right"].values()], abs=2e-4
    )


def bare_ids(right, wrong, **columns):
    """EAP-IG's layout, with nothing beside its ids."""
    kin = [("aunt", "uncle"), ("sister", "brother"), ("niece", "nephew"), ("mother", "father")]
    table = pd.DataFrame([(f"My {one} sat since", f"My {other} sat since") for one, other in kin])
    table = table.set_axis(["clean", "corrupted"], axis=1).assign(correct_idx=right, incorrect_idx=wrong, **columns)
    return write("pairs.csv", table.to_csv(index=False))


def test_spaces_after_an_eap_tables_separators_do_not_reach_the_model():
    write("eap.csv", "clean, corrupted, correct_idx, incorrect_idx\nThe nurse said, The boxer said, 673, 339\n")
    assert "spaces after the separators" in refused("check", "--pairs", "eap.csv")


@pytest.mark.slow
def test_ids_are_taken_for_gpt2s_only_if_they_plainly_are():
    pythia, of_gpt2, of_pythia = "EleutherAI/pythia-70m", (673, 339), (703, 344)
    assert "→  ·she" in ok("check", "--model", GPT2, "--pairs", bare_ids(*of_gpt2))
    for model, words in ((GPT2, "703 is ' how' and 344 is 'ce'"), (pythia, "703 is ' she' and 344 is ' he'")):
        message = refused("check", "--model", model, "--pairs", bare_ids(*of_pythia))
        assert words in message and "idx_tokenizer" in message
    assert "4 pairs align" in ok("check", "--model", pythia, "--pairs", bare_ids(*of_pythia, idx_tokenizer=pythia))


@pytest.mark.parametrize(
    ("words", "are_plain"),
    [
        ([" she", " he"], True),
        ([" how", " some"], False),
        ([f" w{n}" for n in range(16)], True),
        ([f" w{n}" for n in range(30)] + ["ce"], False),
    ],
)
def test_ids_are_plain_if_they_are_pronouns_or_auxiliaries_or_many_whole_words(words, are_plain):
    assert token_ids.are_plainly_answers(words) == are_plain


@pytest.mark.parametrize(
    "sources", [["poet"] * 3 + ["dean"] * 3, ["baker", "pilot", "boxer", "owner", "pupil", "poet"]]
)
def test_too_few_derived_families_are_refused_with_how_they_were_derived(model, sources):
    """Rows are linked by a source that they share, or by each being the next one's base."""
    records = [
        {"clean": f"The {base} paid", "corrupt": f"The {source} paid", "answers": [" is"], "wrong_answers": [" are"]}
        for base, source in zip(["guard", "baker", "pilot", "boxer", "owner", "pupil"], sources, strict=True)
    ]
    for command in ("check", "dev-gate"):
        message = refused(command, "--model", model(), "--pairs", write("pairs.json", lines(*records)))
        assert "rows that share a prompt" in message and "`family`" in message
    grouped = lines(*(record | {"family": record["clean"]} for record in records))
    assert "stamped confirmatory" in ok("check", "--model", model(), "--pairs", write("pairs.json", grouped))
