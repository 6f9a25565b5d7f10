"""The word table, against plain forwards and the field's published values."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.study.record.folder.parts import Parts
from support import (
    PAIRS,
    ROOT,
    Page,
    fail_on_call,
    load,
    ok,
    outside,
    reference,
    refused,
    stored_runs,
    throw,
    tiny,
    write,
)

GPT2 = "openai-community/gpt2"
SENTENCES = ["As the guard watched, the zoologist vanished.", "The pilot", "As the guard watched the poet left again."]


@pytest.fixture(scope="module")
def llama(model):
    return study.load_model(model()), reference.Hooked(model())


def plain_rows(hooked, tokens, bos, window, stride):
    """The distribution after each token, from the first window that holds the token after it."""
    rows, body = {}, tokens[len(bos) :]
    for start in range(0, len(body), stride):
        own = body[start : start + window - len(bos)]
        logp = hooked.forward([*bos, *own])[0].double()
        is_last = start + len(own) == len(body)
        for index in range(len(logp) - (not is_last)):
            rows.setdefault(start + index, logp[index])
        if is_last:
            return [rows[index] for index in range(len(tokens))]


def plain_table(hooked, text, bos=True, window=1000, stride=500):
    tokenizer, found = hooked.tokenizer, []
    tokens, end = tokenizer.encode(text, add_special_tokens=bos), tokenizer.eos_token_id
    rows = plain_rows(hooked, tokens, tokens[:bos], window, stride)
    starts = torch.tensor([tokenizer.decode([token]).startswith(" ") for token in range(len(rows[0]))])
    words = text.split(" ")
    ends = [len(tokenizer.encode(" ".join(words[:count]), add_special_tokens=bos)) for count in range(len(words) + 1)]
    for first, stop in itertools.pairwise(ends):
        after = rows[stop - 1].exp()
        before = rows[first - 1].exp() if first else after * np.nan
        surprisal = -sum(rows[index - 1][tokens[index]] for index in range(first, stop)) if first else np.nan
        divisor = before[starts if starts[tokens[first]] else ~starts].sum() + before[end]
        corrected = surprisal - ((after[starts].sum() + after[end]) / divisor).log()
        found.append([surprisal, corrected, *(-(own * own.log()).sum() for own in (before, after)), stop - first])
    return np.array(found, float)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"engine": "literal"},
        {"bos": False},
        {"window": 5, "stride": 2},
        {"window": 4, "stride": 3},
        {"window": 3, "stride": 2, "bos": False},
    ],
    ids=str,
)
def test_every_column_agrees_with_a_plain_sliding_loop(llama, flags):
    loaded, hooked = llama
    table = study.word_surprisal(loaded, pd.Series(SENTENCES), **flags)
    expected = np.vstack(
        [plain_table(hooked, text, **{k: v for k, v in flags.items() if k != "engine"}) for text in SENTENCES]
    )
    columns = ["surprisal", "corrected_surprisal", "entropy", "next_entropy", "tokens"]
    np.testing.assert_allclose(table[columns].to_numpy(float), expected, atol=1e-4)
    assert table.groupby("text")["word"].agg(" ".join).tolist() == SENTENCES and not [*Path().iterdir()]
    assert table["position"].tolist()[6:10] == [6, 0, 1, 0] and table["length"][3] == len("watched,")


def test_the_corrected_probabilities_of_all_next_words_sum_to_at_most_one():
    tokenizer = tiny.word_tokenizer(["a b a ab ba"], pattern=" ?[ab]")
    tokenizer.eos_token = "<eos>"
    built = tiny.build("phi", vocab_size=len(tokenizer), initializer_range=0.02)
    built.lm_head.bias.data = torch.tensor([-30, -4, -30, 0, 0, 0.4, 0.4])  # <unk>, <eos>, <bos>, " a", " b", a, b
    folder = tiny.save(built, Path("model"), tokenizer)
    words = ["".join(letters) for size in range(1, 8) for letters in itertools.product("ab", repeat=size)]
    table = study.word_surprisal(folder, [f"{before}{word}" for before in ("", "ab ") for word in words])
    last = table.groupby("text").tail(1)
    totals = np.exp(-last[["surprisal", "corrected_surprisal"]]).groupby(last["position"]).sum()
    assert totals["corrected_surprisal"].between(0.9, 1).all() and totals["surprisal"][0] > 1.2


def test_a_text_longer_than_the_context_runs_in_recorded_windows():
    folder = tiny.save(tiny.build("gpt2", n_positions=32), Path("model"))
    text = " ".join(SENTENCES * 4)
    flags = ["--model", folder, "--items", write("story.txt", f"{text}\n")]
    assert "in windows of 32 tokens, with a stride of 16" in ok("surprisal", "--run", "run", *flags)
    expected = plain_table(reference.Hooked(folder), text, window=32, stride=16)
    np.testing.assert_allclose(load("run", "surprisal")["surprisal"], expected[:, 0], atol=1e-4)
    assert "more than the 32 positions" in refused("surprisal", *flags, "--window", 33)
    assert "less than the window" in refused("surprisal", *flags, "--stride", 32)
    assert "the choice stride" in refused("surprisal", "--run", "run", "--stride", 8)


@pytest.mark.slow
def test_several_models_share_one_result_survive_an_interruption_and_are_exported(model, monkeypatch):
    command = [
        "surprisal",
        "--run",
        "run",
        "--items",
        write("items.csv", PAIRS),
        "--model",
        model(),
        "--model",
        "rehearsal",
    ]
    with monkeypatch.context() as patch:
        fail_on_call(patch, Parts, "save", [2], throw(KeyboardInterrupt()))
        refused(*command)
    assert analysis.open_run("run").state == "surprisal unfinished"
    ok(*command, "--patch", 1)
    both, alone = load("run", "surprisal"), study.run_surprisal(model="rehearsal", items="items.csv")["surprisal"]
    assert both["cost"].dims == ("model", "construction", "item", "offset") and "interrupted" in both.attrs["reruns"]
    xr.testing.assert_allclose(both.sel(model="rehearsal", drop=True).drop_vars("revision"), alone)
    assert [load("run", name).attrs["model"] for name in ("patches", "patches-2")] == [str(model()), "rehearsal"]
    assert len(figures.garden_path_cost(both).legends[0].texts) == 2 and "audit passed" in ok("audit", "run")
    ok("export", "run", "--out", "out", "--bits")
    words, costs = (pd.read_csv(f"out/surprisal-{name}.csv") for name in ("words", "cost"))
    np.testing.assert_allclose(words["surprisal"] * np.log(2), both["surprisal"].values.ravel())
    assert [*words][:6] == ["model", "text", "position", "word", "surprisal", "corrected_surprisal"]
    assert words["item"].tolist()[:2] == ["a", "a"] and {*words["ambiguity"]} == {"ambiguous", "unambiguous"}
    per_item = costs.set_index(["model", "construction", "item", "offset"])["cost"].sort_index()
    pd.testing.assert_series_equal(per_item, both["cost"].to_series().dropna().sort_index())
    assert "corrected_mean" in pd.read_csv("out/surprisal-cost-summary.csv")
    assert "no ladder" in refused("address", *command[-4:]) and "given twice" in refused(*command, "--items", "x")


def test_costs_compare_like_with_like_both_ways(llama):
    loaded, hooked = llama
    pairs = [
        ("As he read the poet left.", "As he read, the poet left, again."),
        ("As he read it left at last.", "As he read, it left at last."),
    ]
    rows = "".join(f"{number}\tNPZ\t{one}\t{other}\tleft\n" for number, (one, other) in enumerate(pairs))
    run = study.run_surprisal(
        model=loaded, items=write("items.tsv", PAIRS.splitlines()[0].replace(",", "\t") + "\n" + rows)
    )
    found = run["surprisal"]
    alone = [plain_table(hooked, text[: text.index("left") + 4])[-1, 0] for text in pairs[0]]
    assert found["cost"].values[0, 0, 0] == pytest.approx(alone[0] - alone[1], abs=1e-4)
    one, other = (plain_table(hooked, text)[-3:, :2] for text in pairs[1])
    np.testing.assert_allclose(
        found[["pair_cost", "pair_corrected_cost"]].isel(pair=1).to_dataarray().T, one - other, atol=1e-4
    )
    assert "compared alone, without what is attached to it, in: NPZ item 0." in Page(run.path).first


def test_a_sparse_file_grows_with_its_pairs_and_the_changelog_rebuilds_its_grids(llama):
    def scored(count):
        rows = "".join(f'i{n},c{n},The poet {n} left.,"The poet {n}, left.",left\n' for n in range(count))
        return study.run_surprisal(model=llama[0], items=write(f"{count}.csv", PAIRS.splitlines(True)[0] + rows))

    small, large = scored(5), scored(120)
    result, stored = large["surprisal"], small["surprisal"]
    assert (large.path / "surprisal.nc").stat().st_size < 120 * 4_000 and "audit passed" in ok("audit", large.path)
    for without_grids in (result, analysis.combine([small, large])):
        assert "pair_cost" in without_grids and not {"present", "word", "cost"} & {*without_grids}
    [step] = re.findall(r"sparse grids\n.*?```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)
    renamed = {"cost": "pair_cost", "critical_surprisal": "pair_surprisal", "critical_position": "pair_position"}
    for old, new in renamed.items():
        exec(step.replace("pair_cost", new), names := {"result": result})
        rebuilt = names["cost"].sel(construction=stored["construction"], item=stored["item"])
        expected = stored[old].where(stored["present"])
        xr.testing.assert_allclose(rebuilt.transpose(*expected.dims), expected, atol=1e-4)
    text = result["pair_text"].sel(pair=3, ambiguity="unambiguous").item()
    sentence = stored["sentence"].sel(construction="c3", item="i3", ambiguity="unambiguous")
    assert " ".join(analysis.word_table(result).query(f"text == {text}")["word"]) == sentence == "The poet 3, left."


def test_a_stored_run_of_format_1_has_a_word_table():
    stored_runs(1)
    ok("export", "surprisal", "--out", "out")
    words, stored = pd.read_csv("out/surprisal-words.csv"), load("surprisal", "surprisal")["word_surprisal"]
    found = words.set_index([*stored.dims])["surprisal"].sort_index()
    np.testing.assert_allclose(found, stored.to_series().dropna().sort_index())
    assert words["corrected_surprisal"].isna().all() and figures.garden_path_cost(load("surprisal", "surprisal")).axes


@pytest.mark.slow
def test_gpt2_agrees_with_published_values():
    right = pd.read_csv(outside("../cases/reading/sentences.right.csv"))
    gpt2 = study.load_model(GPT2)
    table = study.word_surprisal(gpt2, right.groupby("text")["word"].agg(" ".join))
    pd.testing.assert_frame_equal(table[[*right]], right, atol=1e-3, rtol=0)
    run = study.run_surprisal(model=gpt2, items=outside("sap/items_Agreement.csv"), leading_space=True)
    published = pd.read_csv(outside("sap/gpt2-words-agreement.csv")).rename(columns={"word_pos": "position"})
    joined = published.merge(analysis.word_table(run["surprisal"]))
    assert len(joined) == len(published)
    np.testing.assert_allclose(joined["surprisal"], joined["surprisal_nats"], atol=1e-3)


@pytest.mark.slow
def test_the_manuals_mixed_model_finds_a_planted_slope(llama):
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", "library(lme4)"]).returncode:
        pytest.skip("R with lme4 is not installed")
    rows = [
        f"{word}\t{zone}\t{item}" for item, text in enumerate(SENTENCES) for zone, word in enumerate(text.split(), 1)
    ]
    run = study.run_surprisal(model=llama[0], items=write("stories.tok", "\n".join(["word\tzone\titem", *rows])))
    study.export(run, out="tables")
    times = analysis.word_table(run["surprisal"]).merge(pd.Series(range(8), name="WorkerId"), how="cross")
    noise = np.random.default_rng(0).normal(size=len(times))
    times["RT"] = 300 + 4 * times["corrected_surprisal"] + 10 * times["WorkerId"] + noise
    times[["WorkerId", "item", "zone", "RT"]].to_csv("reading-times.tsv", sep="\t", index=False)
    [code] = re.findall(r"```r\n(.*?)```", (ROOT / "docs" / "surprisal.md").read_text(), re.S)
    printed = subprocess.check_output(["Rscript", "-e", code, "-e", "cat(fixef(.Last.value)[2])"], text=True)
    assert float(printed.split()[-1]) == pytest.approx(4, abs=0.2)
