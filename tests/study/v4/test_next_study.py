"""Users' own designs, amendments and maps."""

import re
from pathlib import Path

import pytest
import xarray as xr

from patchstudy import analysis
from patchstudy.traces.backends.local import Local
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.job.sites import Site
from support import (
    FAMILIES,
    V4,
    edit,
    fail_on_call,
    load,
    ok,
    reference,
    refused,
    rows,
    throw,
    tiny_study,
    write,
)

GERMAN = """
name = "Komma"
time_limit_minutes = 5
[prompt]
item = "Satz: {sentence}\\nFrage: {question}\\nAntwort:"
candidate = " {name}!"
[questions]
wer = "Wer hat {event}?"
wem = "Wem wurde {event}?"
wieder = "Wer hat wieder {event}?"
[constructions]
aktiv.sentence = "Als {actor} rief[,] hat {first_artikel} {first} {second} {event}."
aktiv.answers = { wer = "first", wem = "second", wieder = "first" }
passiv.sentence = "Als {actor} rief[,] wurde {first_artikel} {first} von {second} {event}."
passiv.answers = { wer = "second", wem = "first", wieder = "second" }
[gate]
fraction = 0.5
[site]
region = "first"
layer = 2
[controls]
lexical = { actor = "lexical_actor" }
random_directions = 3
[components]
alle = { wer = 1, wem = 1, wieder = 2 }
[contrasts]
genus.alle = { aktiv = 1, passiv = -1 }
[seeds]
split = "de:"
random = "de"
bootstrap = 1
replicates = 1000
"""
FAMILIEN = """event;participant_a;participant_b;artikel_a;artikel_b;actor;lexical_actor
geholfen;Ärztin;Bäcker;die;der;Jörg;Anna
gedankt;König;Schäferin;der;die;Uwe;Käthe
gefolgt;Kind;Müller;das;der;Ida;Björn
verziehen;Fürstin;Mädchen;die;das;Eva;Jürgen
"""


@pytest.mark.slow
def test_a_german_study_runs_from_files_alone_and_agrees_with_hooks(model):
    lead = "Satz: Ute half Max.\nFrage: Wer half?\nAntwort: Ute!"
    write("study.toml", GERMAN), write("families.csv", FAMILIEN), write("demonstrations.txt", lead)
    ok("dev-gate", "--run", "run", "--study", "study.toml", "--model", model("gemma3_text"))
    assert "Komma on" in ok("explore", "--run", "run")
    result, hooked = load("run", "exploration"), reference.Hooked(model("gemma3_text"))
    template = (
        lead
        + "\n\nSatz: Als {actor} rief, wurde {artikel_b} {first}| von {second} {event}."
        + "\nFrage: Wem wurde {event}?\nAntwort:"
    )
    first_draw = result["patched_logp"].where(result["kind"] != "random", result["random_logp"].isel(draw=0))
    for family in rows(FAMILIEN.replace(";", ",")):
        if family["event"] in result["family"]:
            cell = result.assign(patched_logp=first_draw).sel(
                family=family["event"], construction="passiv", question="wem", reversal=1
            )
            assert reference.distance(cell, reference.v4_cell(hooked, family, template, 1, 2, " {}!", "de")) < 1e-4
    assert result["random_logp"].std("draw").min() > 0
    effect = analysis.effects(result)["E"].sel(kind="cross").transpose("family", "construction", "question").values
    expected = effect @ [0.25, 0.25, 0.5] @ [0.5, -0.5]
    assert result["family_effect"].sel(estimate="cross", contrast="genus").values == pytest.approx(expected)
    for command in ("audit", "report"):
        ok(command, "run")


def test_the_shipped_study_through_init_gives_identical_numbers(confirmed):
    ok("init", "study")
    ok("dev-gate", "--study", "study/study.toml", "--model", "rehearsal")
    ok("confirm")
    ours, shipped = load("runs/latest", "confirmation"), load(confirmed, "confirmation")
    xr.testing.assert_equal(ours, shipped)
    assert (ours.attrs["protocol"], ours.attrs["deviations"]) == ("V4", shipped.attrs["deviations"])


def test_without_passive_relatives_the_four_contrasts_cannot_be_separated():
    ok("init", "study")
    text = re.sub(
        r'^passive_relative.*\n|, passive_relative = -?1|, "passive_relative"',
        "",
        Path("study/study.toml").read_text(),
        flags=re.M,
    )
    write("study/study.toml", text)
    message = refused("check", "--study", "study", "--model", "rehearsal")
    assert "contrasts.construction_interaction: these constructions cannot separate it" in message


def amended(parent, name="child"):
    ok("amend", parent, name, "--reason", "a later site")
    edit(f"{name}/study.toml", "layer = ", "layer = 4 #")
    ok("dev-gate", "--run", f"{name}-run", "--study", name, "--model", "rehearsal")
    ok("confirm", "--run", f"{name}-run")
    return analysis.open_run(f"{name}-run")


def test_an_amendment_keeps_its_lineage_and_is_not_called_v4(small_failed):
    run = amended(small_failed)
    attrs, lineage = run.patching.attrs, run.record["lineage"]
    assert (attrs["evidence"], attrs["layer"]) == ("confirmatory", 4)
    assert attrs["protocol"].startswith("custom study") and "a later site" in attrs["deviations"]
    assert "site.layer: '17/25' → 4" in lineage["difference"]
    assert lineage["seen"] == run["development"]["family"].values.tolist()


def test_families_that_any_ancestor_saw_are_not_confirmatory():
    ok("dev-gate", "--run", passed := "passed", "--study", tiny_study("study"), "--model", "rehearsal")
    ok("amend", passed, "early", "--reason", "forked before its parent was confirmed")
    ok("dev-gate", "--run", "early-run", "--study", "early", "--model", "rehearsal")
    ok("confirm", "--run", passed)
    attrs = amended("early-run").patching.attrs
    assert attrs["evidence"] == "exploratory" and "already seen" in attrs["deviations"]


def test_a_subset_of_a_custom_studys_variables_never_gets_v4s_weights(shallow_model, confirmed):
    ok("init", "study")
    edit("study/study.toml", "first_mention.C = { active = 1,", "first_mention.C = { active = 3,")
    write("study/families.csv", FAMILIES)
    ok("dev-gate", "--study", "study", "--model", shallow_model())
    ok("explore")
    names, custom, v4 = ["baseline_logp", "patched_logp"], analysis.open_run().patching, load(confirmed, "confirmation")
    unmarked = custom.assign_coords(answer_sign=custom["answer_sign"].drop_attrs())  # as in a run of format 1
    for subset in (custom[names], xr.Dataset({name: custom[name] for name in names}), unmarked[names]):
        with pytest.raises(analysis.ResultError, match="weights of its own"):
            analysis.contrasts(subset)
    for subset in (v4[names], xr.Dataset({name: v4[name] for name in names})):
        xr.testing.assert_allclose(analysis.contrasts(subset)["effect_low"], v4["effect_low"])
    ok("report")
    page = Path("runs/latest/report.html").read_text()
    assert "grammatical subject" not in page and "The shipped demonstrations are" in page and "multiplicity" in page


def test_an_exploration_of_an_earlier_model_of_the_ladder_is_not_current(model, monkeypatch):
    ladder = "--study", tiny_study("study"), "--model", model(), "--model", "rehearsal"
    with monkeypatch.context() as patch:
        fail_on_call(patch, Local, "load", [2], throw(MemoryError()))
        refused("dev-gate", *ladder)
    assert f"on {model()}" in ok("explore")
    ok("dev-gate", *ladder)
    with pytest.raises(analysis.ResultError, match="the ladder has moved on"):
        _ = analysis.open_run().patching
    assert "on rehearsal" in ok("explore")
    run = analysis.open_run()
    assert run.patching.attrs["model"] == "rehearsal" and "on an earlier model" in repr(run)
    assert "audit passed" in ok("audit")


@pytest.mark.slow
def test_the_maps_cell_at_the_site_is_explores_result(small_failed):
    failed = small_failed
    ok("explore", "--run", failed)
    assert "EXPLORATORY" in ok("map", "--run", failed)
    ok("map", "--run", failed, "--region", "first", "--controls")
    explored, cross, controlled = (load(failed, name) for name in ("exploration", "map", "map-2"))
    assert cross["region"].values.tolist() == ["first", "event", "second", "end"]
    for found in (cross, controlled):
        cell = found["family_effect"].sel(region="first", layer=explored.attrs["layer"], drop=True)
        xr.testing.assert_allclose(cell, explored["family_effect"].sel(estimate=cell["estimate"]), atol=1e-6)
    assert (cross["effect_mean"].isel(layer=-1) == 0).all()  # nothing reads the last block's output there
    assert "Choose from" in refused("map", "--run", failed, "--region", "comma")
    ok("audit", failed)


def test_a_map_at_another_region_agrees_with_hooks(small_failed, model):
    failed = small_failed
    ok("map", "--run", failed, "--region", "second", "--controls")
    cell = (
        load(failed, "map")
        .sel(region="second", layer=1, construction="passive", question="agent", reversal=0)
        .isel(family=0)
    )
    [family] = [row for row in rows((V4 / "families.csv").read_text()) if row["event"] == cell["family"]]
    template = reference.v4_template((V4 / "demonstrations.txt").read_text().strip(), "passive", "agent")
    template = template.replace("|", "").replace("{second}", "{second}|")
    assert reference.distance(cell, reference.v4_cell(reference.Hooked(model()), family, template, 0, layer=1)) < 1e-4


def test_v4s_map_of_heads_agrees_with_hooks(small_failed, model):
    assert "one head's output" in ok("map", "--run", small_failed, "--region", "end", "--component", "head")
    cell = load(small_failed, "map").sel(region="end", construction="passive", question="agent", reversal=0)
    cell = cell.isel(family=0).sel(layer=1, head=2, direction="gap_to_clean", kind="cross", candidate="first")
    [family] = [row for row in rows((V4 / "families.csv").read_text()) if row["event"] == cell["family"]]
    template = reference.v4_template((V4 / "demonstrations.txt").read_text().strip(), "passive", "agent")
    hooked = reference.Hooked(model())
    head, tail = template.format(**family, first=family["participant_a"], second=family["participant_b"]).split("|")
    clean, whole = (hooked.tokenizer.encode(head + tail + answer) for answer in ("", f" {family['participant_a']}."))
    sentence = head + tail.split("\n")[0]
    at, comma = len(hooked.tokenizer.encode(sentence)) - 1, len(hooked.tokenizer.encode(head[: head.rindex(",")]))
    prompt = Prompt.of(tuple(clean))
    patch = Edit(Site(1, (at,), "head", 2), Swap(Span(prompt.without(range(comma, comma + 1)), (at - 1,))))
    expected = reference.answer(hooked, Query(prompt, (Candidate("first", tuple(whole[len(clean) :])),), (patch,)))
    assert cell["patched_logp"] == pytest.approx(expected["logp"]["first"], abs=1e-4)
    assert abs(cell["patched_logp"] - cell["baseline_logp"].sel(condition="clean")) > 1e-3
    assert "audit passed" in ok("audit", small_failed) and "Wrote" in ok("report", small_failed)


def test_a_contrast_that_overlaps_another_is_flagged():
    file = Path(tiny_study("study"), "study.toml")
    edit(file, "D = { agent = 1, patient = -1 }", "D = { agent = 2, patient = -1 }")
    ok("dev-gate", "--study", "study", "--model", "rehearsal")
    assert "also shows in the other: first_mention and role_selective." in ok("explore")
