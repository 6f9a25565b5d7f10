"""Surprisal scores the text that was written."""

import json

import numpy as np
import pytest
import torch
import transformers

from patchstudy import analysis, study
from support import Page, load, ok, saved, tiny, write


def plain_surprisal(folder, tokens):
    logp = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return np.array([-logp[index, token].item() for index, token in enumerate(tokens[1:])])


def words_of(folder, name, content, **flags):
    return analysis.word_table(study.run_surprisal(model=folder, items=write(name, content), **flags)["surprisal"])


def test_surprisal_keeps_a_texts_own_spacing(model):
    text, encode = "The rain  stopped, it\\'s said.\n\n    The road dried.", tiny.rehearsal_tokenizer().encode
    total = plain_surprisal(model(), encode(text)).sum()
    from_file = words_of(model(), "a.csv", saved([["item", "text"], [1, text]]))
    assert from_file["word"].tolist() == text.split() and from_file["surprisal"].sum() == pytest.approx(total, abs=1e-3)
    assert study.word_surprisal(model(), [text])["surprisal"].sum() == pytest.approx(total, abs=1e-3)
    with pytest.raises(study.Refusal, match="--text exact"):
        study.word_surprisal(model(), [f" {text}\n"])
    for rule, meant in {"exact": f" {text}\n", "words": text}.items():
        found = study.word_surprisal(model(), [f" {text}\n"], text=rule)["surprisal"].sum()
        assert found == pytest.approx(plain_surprisal(model(), encode(meant)).sum(), abs=1e-3)


def test_labels_stay_apart_and_the_word_word_is_a_word(model):
    table = words_of(model(), "a.csv", "item,rt,sentence\n1.1,3.50,A\n1.10,4.25,B\n1.2,5.00,C\n")
    assert table["item"].tolist() == ["1.1", "1.10", "1.2"] and table["rt"].tolist() == [3.5, 4.25, 5]
    table = words_of(model(), "a.jsonl", '{"item": 1.10, "text": "A"}\n{"item": 1.2, "text": "B"}')
    assert table["item"].tolist() == ["1.10", "1.2"]
    assert words_of(model(), "b.csv", "word\nnot\none\nword\nmore\n")["word"].tolist() == ["not", "one", "word", "more"]


@pytest.mark.parametrize(
    "text", ["word\nThe\nguard\n.\n<EOS>\n", "sentence\nThe guard. </s>\n", "r1,r2\nThe guard,.<|endoftext|>\n"]
)
def test_an_end_marker_is_the_end_of_the_text(model, text):
    tokenizer = tiny.rehearsal_tokenizer()
    expected = plain_surprisal(model(), [*tokenizer.encode("The guard."), tokenizer.eos_token_id])
    table = words_of(model(), "a.csv", text)
    assert table["tokens"].iloc[-1] == 1 and table["surprisal"].iloc[-1] == pytest.approx(expected[-1], abs=1e-4)
    assert table["surprisal"].sum() == pytest.approx(expected.sum(), abs=1e-3)
    with pytest.raises(study.Refusal, match="has <unk>, a special token"):
        study.word_surprisal(model(), "The <unk> left.")


def test_each_unspaced_region_has_its_row_and_digits_that_meet_are_named(model):
    table = words_of(model(), "a.csv", "r1,r2,r3\n猫しか,来なかった,。\n")
    assert [*zip(table["word"], table["region"], strict=True)] == [("猫しか", "r1"), ("来なかった", "r2"), ("。", "r3")]
    with pytest.raises(study.Refusal, match=r"digits meet digits.*--text"):
        words_of(model(), "b.csv", "r1,r2\nin 17,48\n")
    assert words_of(model(), "b.csv", "r1,r2\nin 17,48\n", text="words")["word"].tolist() == ["in", "17", "48"]


def test_a_word_to_a_row_with_regions_and_conditions_gives_the_cost(model):
    texts = {"reduced": "The guard paid|by the poet|left", "unreduced": "The guard who was paid|by the poet|left"}
    rows = [["", "sent_index", "word_index", "word", "region", "condition"]]
    for condition, text in texts.items():
        parts = zip(["Start", "by-phrase", "End"], text.split("|"), strict=True)
        words = [(word, region) for region, part in parts for word in part.split()]
        rows += [[len(rows) + index, 0, index, *word, condition] for index, word in enumerate(words)]
    encode = tiny.rehearsal_tokenizer().encode
    by = [
        plain_surprisal(model(), encode(f"{start} by"))[len(encode(start)) - 1 :].sum()
        for start in (text.partition("|")[0] for text in texts.values())
    ]
    flags = ["--model", model(), "--items", write("a.tsv", saved(rows, delimiter="\t"))]
    assert f"{by[0] - by[1]:.3f}"[:-1] in ok("surprisal", *flags).partition("Cost at each region's first word")[2]
    pairing = ["--ambiguous", "reduced", "--unambiguous", "unreduced", "--critical-region", "By-phrase"]
    ok("surprisal", *flags, *pairing, "--run", "run")
    assert load("run", "surprisal")["pair_cost"][0, 0] == pytest.approx(by[0] - by[1], abs=1e-4)
    assert "audit passed" in ok("audit", "run")


JUDGED = [("The guard left.", "The left guard."), ("The guard left.", "A guard left."), ("Zqa left.", "Zxb left.")]


def judged(folder, **flags):
    lines = [json.dumps({"good_sentence": good, "bad_sentence": bad}) for good, bad in JUDGED]
    return study.run_surprisal(model=folder, items=write("a.jsonl", "\n".join(lines)), **flags)


def test_a_tokenizer_with_no_bos_leads_with_its_end_of_text(tmp_path):
    tokenizer = tiny.rehearsal_tokenizer()
    tokenizer.bos_token = None
    folder = tiny.save(tiny.build("llama"), tmp_path / "no-bos", tokenizer)
    lead = [tokenizer.eos_token_id]
    totals = np.array(
        [
            [plain_surprisal(folder, lead + tokenizer.encode(text, add_special_tokens=False)).sum() for text in pair]
            for pair in JUDGED
        ]
    )
    run = judged(folder)
    np.testing.assert_allclose(
        analysis.word_table(run["surprisal"]).groupby("text")["surprisal"].sum(), totals.ravel(), 1e-5
    )
    assert run["surprisal"]["accuracy_mean"] == (totals[:, 0] < totals[:, 1]).mean()
    assert "has no BOS, so its end-of-text token <eos> leads each text" in Page(run.path).first


def test_with_no_bos_pairs_whose_first_tokens_differ_are_named_and_left_out(model):
    tokenizer = tiny.rehearsal_tokenizer()
    totals = np.array(
        [
            [plain_surprisal(model(), tokenizer.encode(text, add_special_tokens=False)).sum() for text in pair]
            for pair in JUDGED[::2]
        ]
    )
    run = judged([model(), model("gpt2")], bos=False)
    found = run["surprisal"].isel(model=0)
    np.testing.assert_allclose(found["judged_surprisal"][::2], totals, 1e-5)
    assert found["judged_rightly"][1].isnull() and found["accuracy_mean"] == (totals[:, 0] < totals[:, 1]).mean()
    assert "1 of 3 pairs cannot be compared" in Page(run.path).first and "the texts 2 and 3" in Page(run.path).first
    assert "audit passed" in ok("audit", run.path)
