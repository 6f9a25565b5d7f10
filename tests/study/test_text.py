"""The Text rule: the model reads what was written, from files, DataFrames and lists alike."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from patchstudy import study
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.text import Rule
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.kind import PAIRS, table_of
from patchstudy.study.pairs.table.rows import read_pairs
from support import Page, load, ok, refused, saved, stored_runs, tiny, write

COLUMNS = ["family", "base", "source", "base_answer", "source_answer"]


def as_file(cells, how):
    if how == "list":
        return table_of([dict(zip(COLUMNS[1:], cells, strict=True))])
    dialect = {"csv": {}, "quoted": {"quoting": csv.QUOTE_ALL}, "tsv": {"delimiter": "\t"}}[how]
    return TextFile(Path("pairs.csv"), saved([COLUMNS, ["f", *cells]], **dialect).encode())


def scored(file, text=None, model="rehearsal"):
    """The two prompts and the two answers, decoded from the tokens that would be scored."""
    design = PAIRS.parse(PAIRS.gather() | {"pairs.csv": file}, PAIRS.settled({"text": text}))
    checkpoint = Model.named(str(model)).checkpoint()
    [item] = prompts.build(design, design.pairs, checkpoint)
    decode = checkpoint.tokenizer.decode
    texts = [decode(tokens.prompt.tokens[1:]) for tokens in item.tokens.values()]
    answers = [
        [decode(tokens.prompt.tokens[1:] + each.tokens).removeprefix(prompt) for each in tokens.candidates]
        for prompt, tokens in zip(texts, item.tokens.values(), strict=True)
    ]
    assert answers[0] == answers[1]
    return [*texts, *answers[0]]


@pytest.mark.parametrize("how", ["csv", "quoted", "tsv", "list"])
@pytest.mark.parametrize(
    ("written", "answers"),
    [
        (["猫しか", "猫は", "来なかった", "来た"], ["来なかった", "来た"]),
        (["5 - 3 =", "5 - 9 =", "2", "-4"], [" 2", " -4"]),
        (["It costs $", "It is worth €", "5", "60"], ["5", "60"]),
        (["He paid 5 €", "He owed 5 €", "and", "for"], [" and", " for"]),
        (["Il boit de l'", "Il voit la", "eau", "mer"], ["eau", " mer"]),
        (['He said "', "She said (", "yes", "no"], ["yes", "no"]),
        (["The boys'", 'He said "no"', "cat", "twice"], [" cat", " twice"]),
        (["It is well-", "It is ill-", "known", "made"], ["known", "made"]),
        (["He left", "Did he go", ".", "?"], [".", "?"]),
        (["He left", "He met", ".", " her"], [".", " her"]),
        (["In 1990", "In 1991", " 300", " 400"], [" 300", " 400"]),
        (["def f(a):\n\tif  a:\n        x, y, z, w,", "def f(b):\n\n    b, c, d, e,", "f", "g"], [" f", " g"]),
    ],
    ids=range(12),
)
def test_what_is_plainly_meant_needs_no_flag(written, answers, how):
    assert scored(as_file(written, how)) == [*written[:2], *answers]


@pytest.mark.parametrize("how", ["quoted", "list"])
@pytest.mark.parametrize(
    ("written", "as_words"),
    [
        (["to the year 17", "to the year 18", "48", "05"], ["to the year 17", "to the year 18", " 48", " 05"]),
        (["Pi is 3.", "E is 2.", "14", "71"], ["Pi is 3.", "E is 2.", " 14", " 71"]),
        (["Red", "Red and", "\nViolets", " blue"], ["Red", "Red and", " Violets", " blue"]),
        (
            [" Lisbon is in", " Nairobi is in", " Europe", " Africa"],
            ["Lisbon is in", "Nairobi is in", " Europe", " Africa"],
        ),
        (["Dear Sam,\n", "Dear Kim,\n", "I", "We"], ["Dear Sam,", "Dear Kim,", " I", " We"]),
        (["He left", "He met", ".", "her"], ["He left", "He met", ".", " her"]),
        (["x = f", "x = g", "(", "["], ["x = f", "x = g", "(", "["]),
        (["Cat is", "Dog is", "猫", "犬"], ["Cat is", "Dog is", " 猫", " 犬"]),
    ],
    ids=range(8),
)
def test_what_is_unclear_is_refused_and_either_flag_settles_it(written, as_words, how):
    with pytest.raises(study.Refusal, match=r"--text exact.*--text words"):
        scored(as_file(written, how))
    assert scored(as_file(written, how), "exact") == written
    assert scored(as_file(written, how), "words") == as_words


def test_white_space_is_an_answer_only_when_the_text_is_exact():
    written = ["Roses are red,", "Roses are red and", "\n", " blue"]
    assert scored(as_file(written, "csv"), "exact") == written
    with pytest.raises(study.Refusal, match=r"row 2.*--text exact"):
        scored(as_file(written, "csv"))


@pytest.mark.parametrize("text", [None, "exact", "words"])
@pytest.mark.parametrize(
    ("answer", "members"),
    [
        (["birds", "animals"], ["birds", "animals"]),
        ([389], ["389"]),
        ("['birds']", ["birds"]),
        ('["a", "b"]', ["a", "b"]),
        ("[1, 2.50]", ["1", "2.50"]),
        ("('a', 'b')", ["a", "b"]),
    ],
)
def test_a_list_is_never_scored_as_its_spelling(answer, members, text):
    file = as_file(["Sparrows and other", "Trout and other", answer, "fish"], "list")
    [pair] = read_pairs(file, Rule(text or "default")).pairs
    assert [*pair.answers["base"].members] == [member if text == "exact" else f" {member}" for member in members]


def test_another_tokenizers_special_token_is_not_scored_as_its_spelling():
    with pytest.raises(study.Refusal, match="</s> stands for a special token"):
        scored(as_file(["He left.", "He", "</s>", "left"], "csv"))


_ODD = st.text("ab 17\n\r\t\xa0\u200b\u0301.,;-'\"($€猫はกé😀", min_size=1, max_size=6)


@settings(max_examples=300)
@given(st.tuples(_ODD, _ODD, _ODD, _ODD, _ODD), st.sampled_from(["csv", "quoted", "list"]))
def test_exact_tokens_decode_to_what_was_written(parts, how):
    opening, base_end, source_end, base_answer, source_answer = parts
    written = [f"{opening}x{base_end}", f"{opening}yy{source_end}", f"{base_answer}p", f"q{source_answer}"]
    assert scored(as_file(written, how), "exact") == written


# A prompt's ending, with what a writer puts between it and a next word, and the words that may follow.
_ENDINGS = st.sampled_from(
    [
        ("the cat", " ", ["sat", "Été", "12", "-4", "$5", "кошка", "고양이"]),
        ("the cat", "", [".", "?", "'s", ", and", ")"]),
        ("year 17", "", ["48", "05", ".5", "%"]),
        ("year 17", " ", ["48", "and", "-4"]),
        ("猫は", "", ["来た", "。", "犬", "John", "3匹"]),
        ("แมว", "", ["นอน", "กิน"]),
        ("costs £", "", ["5", "20"]),
        ("dit qu'", "", ["il", "elle"]),
        ("said “", "", ["yes", "12"]),
        ("said", " ", ["“yes", "(no", '"so']),
        ("print", "", ["(x", "[0"]),
        ("2+2=", "", ["4", "5"]),
        ("red,", "\n", ["Violets", "And"]),
    ]
)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["", " ", "\n", "  "]), st.sampled_from(["", "a  b ", "if x:\n\t", "é\n\n    "]))
def test_with_no_flag_the_tokens_are_the_intended_ones_or_the_refusal_names_the_flag(data, edge, opening):
    ending, between, words = data.draw(_ENDINGS)
    answers = data.draw(st.permutations(words))[:2]
    intended = [f"{edge}{opening}{name} {ending}" for name in ("猫猫A", "猫猫B")] + [between + each for each in answers]
    # A writer may leave out a space before an answer, but never a line break.
    written = intended if between != " " or data.draw(st.booleans()) else [*intended[:2], *answers]
    try:
        assert scored(as_file(written, data.draw(st.sampled_from(["quoted", "list"])))) == intended
    except study.Refusal as refusal:
        assert "--text exact" in str(refusal) and "--text words" in str(refusal)


def plain_logp(folder, prompt, answer):
    tokenizer, model = tiny.rehearsal_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(folder)
    before, after = tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)
    logp = model(torch.tensor([before + after])).logits[0].log_softmax(-1)
    return sum(logp[len(before) - 1 + index, token].item() for index, token in enumerate(after))


def test_an_answer_is_tokenized_alone_where_a_token_would_span_the_join(model):
    pair = {"base": "It was th", "source": "\n  It is th", "base_answer": "e", "source_answer": "en"}
    assert len(tiny.rehearsal_tokenizer().tokenize(" the")) == 1
    found = study.patch(model(), pd.DataFrame([pair]), "end@1", text="exact")
    expected = [[plain_logp(model(), pair[side], answer) for answer in ("e", "en")] for side in ("base", "source")]
    np.testing.assert_allclose(found["baseline_logp"][0], expected, atol=1e-4)
    assert "that answer was tokenized alone" in found.attrs["deviations"]


def test_a_tokenizer_that_spaces_every_text_adds_no_space_to_an_answer(tmp_path):
    pieces = ["<unk>", "<s>", *"▁1830ab\n", "▁1", "▁18", "▁183", "30"]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {piece: n for n, piece in enumerate(pieces)}, [("▁", "1"), ("▁1", "8"), ("▁18", "3"), ("3", "0")]
        )
    )
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>")
    folder = tiny.save(tiny.build("llama"), tmp_path / "spacing", tokenizer)
    written = ["a 18", "b 18", "30", "31"]
    assert scored(as_file(written, "csv"), "exact", folder) == written


def test_check_and_the_report_show_spaces_and_line_breaks_and_the_rule_is_frozen(model):
    rows = [[name, f" {name}:\n\t猫  x", f" {name}:\n\t猫  y", "\n", " b"] for name in "abcd"]
    flags = ["--model", model(), "--pairs", write("p.csv", saved([COLUMNS, *rows])), "--run", "run"]
    shown = ok("check", *flags, "--text", "exact").replace("|", "")
    assert "·a:↵⇥猫··x  →  ↵" in re.sub(r"\{changed:|\}", "", shown)
    ok("dev-gate", *flags, "--text", "exact")
    assert ":↵⇥猫··y" in Page("run").text
    assert "text: 'exact' → 'words'" in refused("dev-gate", *flags, "--text", "words")
    ok("explore", "--site", "end@1")
    assert load("run", "exploration")["answer"].values[0].tolist() == ["\n", " b"]


def test_a_run_of_format_2_goes_on_with_its_own_text_and_says_so():
    stored_runs("2-rules")
    said = "keeps the text that it was frozen with"
    assert said in ok("confirm", "--run", "runs/text", "--disclose", "an upgrade")
    for name in ("development", "confirmation"):
        found = load("runs/text", name)
        assert ":\nin 1" in found["prompt"].values[0, 0] and found["answer"].values[0].tolist() == [" 48", " 05"]
    for run in ("runs/text", "runs/lines"):
        assert said in Page(run).first and "audit passed" in ok("audit", run)
    ok("surprisal", "--run", "runs/lines", "--items", "items.csv")
    assert said not in Page("confirmed/weights").first
    ok("amend", "runs/text", "next", "--reason", "a new run has today's rule")
    assert "digits meet digits" in refused("check", "--study", "next", "--model", "rehearsal")


def joined(prompt, answer, other_answer="else", text=None):
    """The base prompt and its answer, as they are scored."""
    base, _, spaced, _ = scored(as_file([prompt, f"And {prompt}", answer, other_answer], "csv"), text)
    return base + spaced


def test_a_german_closing_quote_opens_nothing():
    assert joined("„Ja“", "sagte") == "„Ja“ sagte"
    assert joined("Er rief: »Ja!«", "und") == "Er rief: »Ja!« und"
    assert joined("He said “", "yes") == "He said “yes"
    assert joined("他说“", "yes") == "他说“yes"


@pytest.mark.parametrize("prompt", ["He is 6' 2\"", 'go home,"', 'no," he said. "'])
def test_a_straight_quote_that_may_open_or_close_is_refused(prompt):
    with pytest.raises(study.Refusal, match=r"may or may not follow.*--text exact"):
        joined(prompt, "yes")
    assert joined(prompt, " yes", " no") == f"{prompt} yes"


def test_a_letter_in_single_quotes_is_no_elision_and_no_clitic():
    assert joined("The letter 's'", "is") == "The letter 's' is"
    with pytest.raises(study.Refusal, match="may or may not follow a space"):
        joined("The letter", "'s'", "'t'")


def test_a_range_goes_on_after_its_dash():
    assert joined("in 1990–", "1995", "1996") == "in 1990–1995"
    assert joined("He left –", "again") == "He left – again"


def test_a_marked_line_keeps_its_indent():
    assert joined("def f():\n{line:    return}", "x") == "def f():\n    return x"
    assert joined("Look.\n{subject: The key}", "is") == "Look.\nThe key is"


def test_a_call_with_one_text_is_no_list():
    assert joined("print", '("a")', '("b")', text="exact") == 'print("a")'
    assert joined("print ", '("a",)', text="exact") == "print a"
    with pytest.raises(study.Refusal, match="is a list"):
        joined("print", 'c("a")', text="exact")
