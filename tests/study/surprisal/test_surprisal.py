import json

import numpy as np
import pandas as pd
import pytest

from support import PAIRS, load, ok, outside, reference, refused, rows, write

GPT2 = "openai-community/gpt2"


def by_hooks(hooked, before, word, bos=True):
    start, tokens = (hooked.tokenizer.encode(text, add_special_tokens=bos) for text in (before, before + word))
    logp, _ = hooked.forward(tokens)
    return -sum(logp[index - 1, tokens[index]].item() for index in range(len(start), len(tokens)))


@pytest.mark.parametrize("flags", [[], ["--leading-space"], ["--no-bos"], ["--engine", "literal"]], ids=str)
def test_every_word_agrees_with_hooks(model, flags):
    ok("surprisal", "--run", "run", "--model", model(), "--items", write("items.csv", PAIRS), *flags)
    result, hooked = load("run", "surprisal"), reference.Hooked(model())
    space, bos = " " * ("--leading-space" in flags), "--no-bos" not in flags
    assert (result.attrs["bos"], result.attrs["leading_space"]) == (
        "<bos>" if bos else "none",
        "yes" if space else "no",
    )
    assert "Garden-path cost" in ok("surprisal", "--run", "run")  # with no flag repeated
    for row in rows(PAIRS):
        cell, critical = result.sel(construction=row["construction"], item=row["item"]), []
        for ambiguity in ("ambiguous", "unambiguous"):
            words = row[ambiguity].split()
            expected = [by_hooks(hooked, "", space + words[0]) if bos else np.nan]
            expected += [
                by_hooks(hooked, space + " ".join(words[:at]), f" {words[at]}", bos) for at in range(1, len(words))
            ]
            np.testing.assert_allclose(
                cell["word_surprisal"].sel(ambiguity=ambiguity)[: len(words)], expected, atol=2e-4
            )
            critical.append(expected[words.index(row["disambiguator"])])
        np.testing.assert_allclose(cell["critical_surprisal"], critical, atol=1e-4)
        assert cell["cost"].sel(offset=0).item() == pytest.approx(critical[0] - critical[1], abs=2e-4)
    assert result["critical_surprisal"].dims == ("construction", "item", "ambiguity")
    assert result["cost_items"].values.tolist() == [[3, 3, 2], [2, 2, 2]]


@pytest.mark.slow
def test_patches_agree_with_hooks_and_name_the_pair_that_cannot_be_aligned(model):
    shown = ok("surprisal", "--run", "run", "--model", model(), "--items", write("items.csv", PAIRS), "--map")
    assert "NPZ item c: the ambiguous sentence is not" in shown and "EXPLORATORY" in shown
    result, hooked = load("run", "patches"), reference.Hooked(model())
    encode = hooked.tokenizer.encode
    tokens, word = encode("The pilot who was sent the file smiled"), len(encode("The pilot who was sent the file"))
    gap, site = (
        range(len(encode("The pilot")), len(encode("The pilot who was"))),
        len(encode("The pilot who was sent the")) - 1,
    )
    kept = [index for index in range(len(tokens)) if index not in gap]
    donor = hooked.forward(tokens, layer=2, at=site)[1]
    place = [tokens[index] for index in kept], kept, 2, kept.index(site)
    own = hooked.forward(*place)[1]
    random = reference.control(own, donor, reference.normal("surprisal:MVRR item a:2:clean_to_gap", len(own)))
    cell = result.sel(construction="MVRR", item="a", words_before=2, layer=2, direction="clean_to_gap")
    for kind, state in (("cross", donor), ("identity", own), ("random", random)):
        logp, _ = hooked.forward(*place, state)
        expected = -sum(logp[kept.index(index) - 1, tokens[index]].item() for index in range(word, len(tokens)))
        assert cell["patched_surprisal"].sel(kind=kind).item() == pytest.approx(expected, abs=1e-4)
    # After the last block, the word before holds all that predicts a one-token word.
    cell = result.sel(construction="NPZ", item="a", words_before=1, layer=3, estimate="cross")
    saved = cell["baseline_surprisal"].sel(condition="gap") - cell["baseline_surprisal"].sel(condition="clean")
    assert abs(saved) > 0.01 and cell["item_effect"].item() == pytest.approx(saved.item(), abs=1e-4)
    ok("surprisal", "--run", "run", "--patch", 2, "--words-before", 2)
    one = load("run", "patches-2")["item_effect"]
    np.testing.assert_allclose(one, result["item_effect"].sel(layer=[2], words_before=[2]), atol=1e-6)
    for command in ("audit", "report", "export"):
        ok(command, "run")


def suite(first="the woman"):
    def condition(name, comma):
        regions = enumerate(["As the guard watched", comma, f" {first}", "left ", "again"], 1)
        return {"condition_name": name, "regions": [{"region_number": n, "content": text} for n, text in regions]}

    items = [{"item_number": n, "conditions": [condition("bare", ""), condition("comma", ",")]} for n in (1, 2)]
    return json.dumps({"meta": {"name": "npz"}, "region_meta": dict(enumerate("ABCDE", 1)), "items": items})


def test_a_suite_by_region_and_as_pairs(model):
    pairing = "--ambiguous", "bare", "--unambiguous", "comma", "--critical-region", 4
    ok("surprisal", "--run", "run", "--model", model(), "--items", write("suite.json", suite()), *pairing)
    cell, hooked = load("run", "surprisal").isel(item=0), reference.Hooked(model())
    parts = ["As the guard watched", ",", " the woman", " left", " again"]
    expected = [by_hooks(hooked, "".join(parts[:at]), parts[at]) for at in range(5)]
    np.testing.assert_allclose(cell["region_surprisal"].sel(condition="comma"), expected, atol=2e-4)
    assert cell["region_surprisal"].sel(condition="bare", region="B") == 0
    np.testing.assert_allclose(cell["critical_surprisal"].squeeze(), cell["region_surprisal"].sel(region="D"))
    assert "the choice leading_space" in refused("surprisal", "--run", "run", "--leading-space", *pairing)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PAIRS.replace(",vanished\n", ",the\n"), "row 3: the disambiguator 'the' is 2 times"),
        (PAIRS.replace("b,NPZ", "a,NPZ"), "row 3 repeats"),
        (PAIRS.replace("b,NPZ", "b,npz"), "differ only in letter case"),
        (
            "item,condition,disambPositionUnamb,unambiguous,disambPositionAmb,ambiguous\n1,X,2,a b c,3,d b c",
            "'c' in one",
        ),
        (suite().replace('"comma"', '"bare"', 1), "needs each of the conditions"),
        (suite()[:-9], "not valid JSON"),
    ],
    ids=range(6),
)
def test_faulty_items_are_named(text, words):
    assert words in refused("surprisal", "--model", "rehearsal", "--items", write("items", text))


@pytest.mark.slow
def test_gpt2_reproduces_the_sap_benchmarks_published_values():
    published = pd.read_csv(outside("sap/gpt2-critical-word-npz.csv")).set_index(["item", "ambiguity"])[
        "surprisal_nats"
    ]
    ok("surprisal", "--run", "run", "--model", GPT2, "--items", outside("sap/items_ClassicGP.csv"), "--leading-space")
    result = load("run", "surprisal").sel(construction="NPZ")
    np.testing.assert_allclose(result["critical_surprisal"].to_series()[published.index], published, atol=1e-3)
    assert result["cost_mean"].sel(offset=0).item() == pytest.approx(4.789, abs=1e-3)


@pytest.mark.parametrize(("name", "items"), [("mvrr", 28), ("npz_ambig", 24)])
def test_the_published_suites_give_surprisal_by_region(model, name, items):
    ok("surprisal", "--run", "run", "--model", model(), "--items", outside(f"syntaxgym/{name}.json"))
    result = load("run", "surprisal")
    assert result["region_surprisal"].shape == (items, 4, 6)
    assert ((result["region_surprisal"] > 0) == (result["region_text"] != "")).all()
