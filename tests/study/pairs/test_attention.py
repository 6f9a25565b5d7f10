"""Patterns that are read, swapped and knocked out; the lens; and direct attribution."""

import contextlib
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers

from patchstudy import study
from patchstudy.analysis import figures
from patchstudy.analysis.pairs import verify
from patchstudy.study import Circuit, Hypothesis, Patch, Read, Refusal, Study
from patchstudy.traces import kernel, tap_kernel
from patchstudy.traces.models.architectures import ARCHITECTURES
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import (
    EQUAL_PAIRS,
    Page,
    attention,
    fail_on_call,
    graph,
    ok,
    outside,
    pairs_study,
    reference,
    refused,
    rows,
    tiny,
    write,
)
from support.questions import Question

# Longer than the tiny models' windows, and with answers whose first tokens differ.
ROWS = [
    row
    | {key: f"{row[key]} who the owner paid" for key in ("base", "source")}
    | {"base_answer": "a poet", "source_answer": "the"}
    for row in rows(EQUAL_PAIRS)
]
GPT2 = "openai-community/gpt2"
DEVELOPMENT = [row | {"split": "dev"} for row in ROWS[:2]]
NAMES = sorted({*ARCHITECTURES, *tiny.CONFIGS, "gemma3"} - {"bloom"})
QUICK = {"gemma3_text", "gpt_neo"}
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]


class Hooks:
    """The first pair, with the source as the donor."""

    def __init__(self, folder, row=ROWS[0]):
        self.hooked = reference.Hooked(folder)
        question = Question(self.hooked)
        self.base, self.source = (question.encode(row[each]) for each in ("base", "source"))
        self.subject, self.last = question.positions(row["base"], "subject.all"), len(self.base) - 1
        self.answer = question.encode(f"{row['base']} {row['base_answer']}")[len(self.base) :]
        self.own, self.rival = self.answer[0], question.encode(f"{row['base']} the")[-1]

    def logp(self, *edits):
        with contextlib.ExitStack() as stack:
            for edit in edits:
                stack.enter_context(edit)
            logp = self.hooked.forward(self.base + self.answer[:-1])[0]
        return logp[range(self.last, len(logp)), self.answer].sum().item()


def ours(result):
    return result["patched_logp"].sel(pair=0, direction="source_to_base", candidate="base").isel(kind=0).item()


@pytest.mark.parametrize("name", EVERY)
def test_reads_swaps_and_knockouts_agree_with_plain_pytorch(model, name):
    checkpoint = read_checkpoint(resolve(str(model(name))))
    if not checkpoint.heads:
        with pytest.raises(Refusal, match="does not know where"):
            study.patch(model(name), ROWS[:1], Read("end@1.1", keys="bos"))
        return
    loaded, plain, every = study.load_model(model(name)), Hooks(model(name)), slice(None)
    hooked, last, top = plain.hooked, plain.last, checkpoint.blocks - 1
    given = Patch("-3@0.pattern", edit="knockout", keys="-4")

    def under_given():
        return attention.knockout(hooked, 0, every, last - 2, [last - 3])

    with under_given():
        patterns = {layer: attention.pattern(hooked, plain.base, layer) for layer in (1, top)}
        donor = {layer: attention.pattern(hooked, plain.source, layer) for layer in (1, 2)}
        lens = attention.lens(hooked, plain.base, 1, last - 1)
    swaps = attention.swap(hooked, 1, 3, last, donor[1]), attention.swap(hooked, 2, every, last - 1, donor[2])
    everywhere = list(range(last - 2, last + len(plain.answer)))
    knockouts = (
        attention.knockout(hooked, 1, 2, everywhere, [last - 2]),
        attention.knockout(hooked, top, every, last, [last - 2]),
    )
    expected = plain.logp(under_given(), *swaps), plain.logp(under_given(), *knockouts)
    assert min(abs(each - plain.logp(under_given())) for each in expected) > 2e-4

    for engine in ("tree", "literal"):

        def made(test, engine=engine):
            return study.patch(loaded, ROWS[:2], test.replace(given=given), engine=engine)

        knocked = made(Patch(["everywhere@1.2.pattern", f"end@{top}.pattern"], edit="knockout", keys="-3"))
        assert ours(knocked) == pytest.approx(expected[1], abs=1e-4)
        swap = Patch(["end@1.3.pattern", "-2@2.pattern"])
        if checkpoint.values_are_projected:
            assert ours(made(swap)) == pytest.approx(expected[0], abs=1e-4)
        else:
            with pytest.raises(Refusal, match="cannot be swapped"):
                made(swap)
        whole = made(Read(["prompt.all@1.2", f"prompt.all@{top}.0"])).sel(pair=0, condition="base")
        for ours_of_a_head, (layer, head) in zip(whole["pattern"], [(1, 2), (top, 0)], strict=True):
            weights = ours_of_a_head.fillna(0).values[1 : last + 1, : last + 1]
            assert weights == pytest.approx(patterns[layer][head, 1:].numpy(), abs=1e-4)
        assert (whole["attention"].item() == pytest.approx(1, abs=1e-5)) != (name == "gpt_oss")  # which has sinks
        seen = made(Read("-2@1", read="lens")).sel(pair=0, condition="base")
        assert seen["lens"].item() == pytest.approx((lens[plain.own] - lens[plain.rival]).item(), abs=1e-4)
        assert seen["lens_token"].item() == hooked.tokenizer.decode([lens.argmax().item()])


@pytest.mark.parametrize("name", EVERY)
def test_direct_attributions_agree_with_plain_pytorch_and_sum_to_the_margin(model, name):
    checkpoint = read_checkpoint(resolve(str(model(name))))
    if checkpoint.why_no_graph or not checkpoint.layout["final_norm"]:
        with pytest.raises(Refusal, match=r"no direct attribution|does not know where"):
            study.patch(model(name), ROWS[:1], Read("end@1.0", read="direct"))
        return
    loaded, plain, top = study.load_model(model(name)), Hooks(model(name)), checkpoint.blocks - 1
    _, values, _ = graph.Graph(plain.hooked).run(plain.base)
    senders = {"end@embedding": "input", "end@1.2": "a1.h2", f"end@{top}.mlp": f"m{top}"}
    vectors = [values[sender].squeeze(0)[-1] for sender in senders.values()]
    expected, biases = attention.direct(plain.hooked, plain.base, vectors, plain.own, plain.rival)
    logp = plain.hooked.forward(plain.base)[0][-1]
    margin = (logp[plain.own] - logp[plain.rival]).item()
    is_capped = getattr(plain.hooked.model.config.get_text_config(), "final_logit_softcapping", None)

    def read(sites, quantity="direct", engine="tree"):
        return study.patch(loaded, ROWS[:1], Read(sites, read=quantity), engine=engine).sel(pair=0, condition="base")

    for engine in ("tree", "literal"):
        assert [read(site, engine=engine)["direct"].item() for site in senders] == pytest.approx(expected, abs=1e-4)
    heads = [f"end@0-{top}.{head}" for head in range(checkpoint.heads)]
    by_heads, by_attentions = (
        read(["end@embedding", f"end@0-{top}.mlp", *each]) for each in (heads, [f"end@0-{top}.attention"])
    )
    assert by_heads["direct"].item() == pytest.approx(by_attentions["direct"].item(), abs=1e-4)
    assert by_heads["direct_bias"].item() == pytest.approx(biases, abs=1e-4)
    assert is_capped or (by_heads["direct"] + by_heads["direct_bias"]).item() == pytest.approx(margin, abs=1e-4)
    assert read(f"end@{top}", "lens")["lens"].item() == pytest.approx(margin, abs=1e-4)


@pytest.fixture
def gated(shallow_model):
    return study.dev_gate(model=shallow_model(), pairs=DEVELOPMENT)


def test_maps_of_patterns_agree_with_plain_pytorch(gated, shallow_model):
    plain = Hooks(shallow_model())
    at = {"pair": 0, "direction": "source_to_base", "region": "end"}
    table = [row | {"answer": row["base_answer"]} for row in DEVELOPMENT]
    one_answer = study.dev_gate(
        run="one", model=shallow_model(), pairs=pd.DataFrame(table).drop(columns=["base_answer", "source_answer"])
    )
    by_head = study.map_sites(one_answer, region="end", component="pattern").map["logp_change"].sel(at)
    for layer, head in ((0, 1), (2, 3)):
        donor = attention.pattern(plain.hooked, plain.source, layer)
        expected = plain.logp(attention.swap(plain.hooked, layer, head, plain.last, donor)) - plain.logp()
        assert by_head.sel(layer=layer, head=head).item() == pytest.approx(expected, abs=1e-5)

    keys = {"edit": "knockout", "keys": "subject.all", "window": 2, "controls": True}
    by_window = study.map_sites(one_answer, region="end", component="pattern", **keys).map
    knockouts = (attention.knockout(plain.hooked, layer, slice(None), plain.last, plain.subject) for layer in (1, 2))
    assert by_window["logp_change"].sel(at).sel(layer=1).item() == pytest.approx(
        plain.logp(*knockouts) - plain.logp(), abs=1e-5
    )
    assert "head" not in by_window.dims and figures.block_curves(by_window).axes
    assert "audit passed" in ok("audit", "one") and "knocking" in Page("one").text


def test_a_knockouts_control_blocks_as_many_other_tokens_and_never_the_bos(shallow_model):
    plain = Hooks(shallow_model())
    found = study.patch(shallow_model(), ROWS[:1], Patch("end@0-1.pattern", edit="knockout", keys="subject"))
    control = found["patched_logp"].sel(pair=0, direction="source_to_base", candidate="base", kind="random").item()

    def blocked(key):
        return plain.logp(
            *(attention.knockout(plain.hooked, layer, slice(None), plain.last, [key]) for layer in (0, 1))
        )

    [key] = [key for key in range(plain.last + 1) if abs(blocked(key) - control) < 2e-6]
    assert key not in (0, plain.subject[-1], plain.last)
    none = study.patch(shallow_model(), ROWS[:2], Patch("end@1.pattern", edit="knockout", keys="prompt.all"))
    assert none["log_odds"].sel(kind="random").isnull().all() and "others" in none.attrs["no_control"]


def test_a_swaps_control_is_the_donors_pattern_in_another_order(shallow_model, monkeypatch):
    plain, swapped, seen = Hooks(shallow_model()), tap_kernel.swapped, []

    def spy(outputs, values, heads, forward, layer, memory):
        seen.extend(columns for _, _, columns, _ in forward["patterns"][layer]["swaps"])
        return swapped(outputs, values, heads, forward, layer, memory)

    monkeypatch.setattr(tap_kernel, "swapped", spy)
    found = study.patch(shallow_model(), ROWS[:1], "end@1.2.pattern", engine="literal", direction="source_to_base")
    [order] = {tuple(columns) for columns in seen if columns != sorted(columns)}
    assert order[0] == 0 and sorted(order) == list(range(plain.last + 1))
    donor = attention.pattern(plain.hooked, plain.source, 1)
    donor[2, plain.last, list(order)] = donor[2, plain.last].clone()
    control = found["patched_logp"].sel(candidate="base", kind="random").item()
    assert control == pytest.approx(plain.logp(attention.swap(plain.hooked, 1, 2, plain.last, donor)), abs=1e-5)


@pytest.mark.parametrize("keys", [{"read": "attention", "keys": "subject.all"}, {"read": "lens"}, {"read": "direct"}])
@pytest.mark.slow
def test_a_map_of_a_read_has_its_sites_values_from_one_pass(gated, shallow_model, keys, monkeypatch):
    passes = fail_on_call(monkeypatch, kernel, "_tree", (), None)
    found = study.map_sites(gated, given="zero:subject@0.mlp", **keys).map
    assert len(passes) == 1  # of every prompt, after the opening that they share with the gate
    site = {"layer": 2} if keys["read"] == "lens" else {"layer": 2, "head": 1}
    test = Read("end@" + ".".join(map(str, site.values())), given="zero:subject@0.mlp", **keys)
    named = study.explore(gated, site=test).patching
    assert found[keys["read"]].sel(region="end", **site).values == pytest.approx(named[keys["read"]].values, abs=1e-5)
    assert found["read_low"].sel(region="end", **site).values == pytest.approx(named["read_low"].values, abs=1e-3)
    assert "audit passed" in ok("audit", gated.path) and "Limits of a read" in Page(gated.path).text
    ok("export", gated.path)


def test_attention_to_keys_is_summed_over_them_and_averaged_over_heads_and_tokens(shallow_model):
    plain = Hooks(shallow_model())
    found = study.patch(shallow_model(), ROWS[:1], Read("prompt.all@1-2.pattern", keys="subject.all"))
    patterns = [
        attention.pattern(plain.hooked, plain.base, layer)[:, 1:, plain.subject].sum(-1).mean() for layer in (1, 2)
    ]
    assert found["attention"].sel(condition="base").item() == pytest.approx(np.mean(patterns), abs=1e-5)
    wrong = found.assign(attention=found["attention"] + 1)
    assert any("between 0 and 1" in problem for problem in verify.patching(wrong))


def test_only_one_blocks_patterns_are_held_at_a_time(gated, monkeypatch):
    read, held, most = tap_kernel.read_weights, [], []

    def spy(weights, *arguments):
        held.append(weakref.ref(weights.untyped_storage()))
        most.append(sum(each() is not None for each in held))
        return read(weights, *arguments)

    monkeypatch.setattr(tap_kernel, "read_weights", spy)
    study.map_sites(gated, read="attention", keys="bos", tokens=True)
    assert len(most) >= 8 and max(most) == 1


@pytest.mark.slow
def test_reads_are_registered_and_confirmed_beside_patches_and_circuits(tmp_path):
    _, table = tiny.planted(tmp_path / "model")
    tests = {
        "direct": Read([f"end@1.{head}" for head in range(4)], read="direct"),
        "without": Read([f"end@1.{head}" for head in range(4)], read="direct", given="zero:end@1.0"),
        "bos": Read("end@1.0", keys="bos"),
        "whole": Read("prompt.all@1.0"),
        "patch": Patch("end@1.0"),
        "circuit": Circuit(8),
    }
    hypotheses = {
        "writes": Hypothesis(test="direct", direction="positive"),
        "lowers": Hypothesis(test="without", minus="direct", direction="negative", condition="base"),
        "attends": Hypothesis(test="bos", above=0.9),
    }
    mine = Study(pairs=rows(table)[:16], models=["model"], tests=tests, hypotheses=hypotheses)
    assert Study.read(mine.write("written")) == mine
    study.register(run="run", study=mine)
    ok("dev-gate", "--run", "run")
    ok("confirm", "--run", "run")
    run = study.confirm("run")
    assert run.verdicts["verdict"].tolist() == ["supported", "supported", "contradicted"]
    direct, without = (run.tests[name]["direct"].sel(condition="base") for name in ("direct", "without"))
    assert run.verdicts["mean"]["lowers"] == pytest.approx((without - direct).mean().item())
    assert "reads the direct attribution" in (run.path / "preregistration.md").read_text()
    assert "audit passed" in ok("audit", "run") and "Limits of a read" in Page("run").text
    assert figures.attention_pattern(run.tests["whole"], pair=run.patching["pair"].values[1], condition="source").axes
    ok("export", "run")


def test_a_read_is_a_look_at_its_families(shallow_model):
    study.patch(shallow_model(), ROWS, Read("end@1.1", keys="subject"))
    mine = Study(pairs=ROWS, gate={"fraction": 0.01}, sites="end@2", read="lens")
    assert study.confirm(study.dev_gate(study=mine, model=shallow_model())).patching.attrs["evidence"] == "exploratory"


def test_a_lens_is_exploratory_on_prompts_whose_margins_were_seen(shallow_model):
    seen = [
        row | {"family": f"x{index}", "split": "dev", "source": "A " + row["source"]} for index, row in enumerate(ROWS)
    ]
    study.dev_gate(run="seen", pairs=seen, model=shallow_model())
    mine = Study(pairs=ROWS, gate={"fraction": 0.01}, sites="end@3", read="lens", hypotheses={"h": Hypothesis(above=0)})
    assert study.confirm(study.dev_gate(study=mine, model=shallow_model())).patching.attrs["evidence"] == "exploratory"


def test_a_pattern_alone_or_attention_to_more_keys_is_not_confirmed(shallow_model):
    gate = study.dev_gate(study=Study(pairs=ROWS, gate={"fraction": 0.01}), model=shallow_model())
    with pytest.raises(Refusal, match="nothing to confirm"):
        study.confirm(gate, site="end@1.1", read="attention")
    tests = {keys: Read(["end@1.1", "end@2.pattern"], keys=f"{keys}.all") for keys in ("prompt", "subject")}
    hypotheses = {"h": Hypothesis(test="prompt", minus="subject", direction="positive")}
    mine = Study(pairs=ROWS, gate={"fraction": 0.01}, tests=tests, hypotheses=hypotheses)
    with pytest.raises(Refusal, match="always gets as much"):
        study.confirm(study.dev_gate(run="other", study=mine, model=shallow_model()))


def blind_to(keys):
    return Patch("end@1.1.pattern", edit="knockout", keys=keys)


@pytest.mark.parametrize(
    "test, hypothesis, cause",
    [
        (Read("end@1.1", keys="subject"), {"direction": "positive"}, "cannot be negative"),
        (Read("end@1.1"), {"above": 0.5}, "needs a test with keys"),
        (Read("end@1", read="lens"), {"estimate": "share_recovered", "above": 0.5}, "takes no estimate"),
        (Read("subject@1.1", keys="end"), {"above": 0.5}, "cannot fail"),
        (Read("subject@1", read="lens", given="zero:end@0"), {"above": 0}, "No given edit comes before"),
        (Read("end@1.1", keys="subject", given="zero:end@1.2"), {"above": 0.5}, "No given edit comes before"),
        (Read("end@1", read="lens", given="zero:subject@1.mlp"), {"above": 0}, "No given edit comes before"),
        (Read("end@2.1", keys="subject", given="swap:det@0"), {"above": 0.5}, "No given edit comes before"),
        (Read("end@1.1", keys="subject", given=blind_to("subject")), {"above": 0.5}, "has none of the tokens"),
        (Read("end@1.1", keys="prompt.all", given=blind_to("bos")), {"above": 0.5}, "has all of the tokens"),
        (Read("end@1.1", keys="subject"), {"above": 1, "direction": "negative"}, "between 0 and 1"),
        (Read("det@1", read="lens"), {"above": 0}, "their mean is 0"),
        (Read("end@1.mlp", read="direct", given="zero:end@1.mlp"), {"above": 0}, "the very state"),
        (Read("end@1.1", read="direct", given="zero:end@2"), {"above": 0}, "no direct attribution"),
        (Read(["end@1.1", "end@1.attention"], read="direct"), {"above": 0}, "count twice"),
        (Patch("subject@1.pattern", edit="knockout", keys="end"), {"above": 0}, "keys come after"),
        (Patch(["end@1.pattern", "end@1.1.pattern"]), {"above": 0}, "one token"),
        (
            Patch(
                "end@1.1.pattern",
                edit="knockout",
                keys="prompt.all",
                given=Patch("end@1.pattern", edit="knockout", keys="bos"),
            ),
            {"above": 0},
            "nothing to attend to",
        ),
    ],
)
def test_what_could_not_fail_or_has_no_meaning_is_refused(shallow_model, test, hypothesis, cause):
    with pytest.raises(Refusal, match=cause):
        marked = [row | {key: "{det:So} " + row[key] for key in ("base", "source")} for row in ROWS]
        mine = Study(
            pairs=marked, gate={"fraction": 0.01}, tests={"a": test}, hypotheses={"h": Hypothesis(**hypothesis)}
        )
        study.confirm(study.dev_gate(study=mine, model=shallow_model()))


def test_flags_that_do_not_go_together_are_refused_by_name(gated, shallow_model):
    assert "keys" in refused("explore", "--site", "end@1.pattern", "--edit", "knockout")
    assert "pattern" in refused("map", "--edit", "knockout", "--keys", "subject")
    assert "swapped, restored or knocked out" in refused("map", "--component", "pattern", "--edit", "zero")
    assert "--edit" in refused("explore", "--site", "end@1", "--read", "lens", "--edit", "zero")
    assert "--keys" in refused("map", "--read", "attention")
    write("unequal.csv", EQUAL_PAIRS.replace("old baker", "very old baker"))
    with pytest.raises(Refusal, match="same index"):
        study.patch(shallow_model(), "unequal.csv", "end@1.1.pattern")


@pytest.mark.slow
def test_vig_et_als_effects_are_reproduced():
    table = pd.read_csv(outside("vig/winobias-gpt2.csv"))
    gpt2, tokenizer = study.load_model(GPT2), transformers.AutoTokenizer.from_pretrained(GPT2)
    lengths = table[["base_answer", "source_answer"]].map(lambda text: len(tokenizer.encode(f" {text}")))
    for head in ("5_8", "5_10", "4_6", "5_9"):
        found = study.patch(gpt2, table, f"end@{head.replace('_', '.')}.pattern", bos=False, direction="source_to_base")
        change = found["patched_logp"].sel(kind="cross").squeeze("direction") - found["baseline_logp"].sel(
            condition="base"
        )
        per_token = change.transpose("pair", "candidate").values / lengths.to_numpy()
        assert np.exp(per_token[:, 1] - per_token[:, 0]) - 1 == pytest.approx(
            table[f"their_{head}"].to_numpy(), abs=1e-3
        )


@pytest.mark.parametrize("heads", [["1.0"], ["1.0", "2.1"]])
def test_whole_patterns_by_themselves_are_shown_though_they_have_no_estimate(shallow_model, heads):
    tests = "".join(
        f'tests.t{n} = {{ read = "attention", sites = ["prompt.all@{at}"] }}\n' for n, at in enumerate(heads)
    )
    write(Path(pairs_study(table=EQUAL_PAIRS), "study.toml"), f"gate.fraction = 0.1\n{tests}")
    ok("dev-gate", "--run", "run", "--study", "study", "--model", shallow_model())
    assert "is kept whole" in ok("explore", "--run", "run")
    assert "is kept whole" in Page("run").first
