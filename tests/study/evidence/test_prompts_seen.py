"""A look is at prompts: in whatever table they stand, and by whichever command."""

import random
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from patchstudy import analysis, study
from patchstudy.analysis.reports.answer import answer
from patchstudy.study.kinds import kind_of
from patchstudy.study.record.evidence import ledger, sightings
from patchstudy.study.record.folder.run_folder import RunFolder
from support import ok, stored_runs, tiny, write

NOUNS = ["guard", "pilot", "poet", "dean", "boxer", "baker", "farmer", "sailor"]
ABLATION = 'sites = ["subject@1"]\nedit = "zero"\n'
SWAP = 'sites = ["subject@1"]\n'
BASELINE = '[hypotheses.h]\ncontrast = "overall"\nestimate = "baseline"\ndirection = "positive"\n'


def prompt(noun, tail="by the door"):
    return f"The {{subject:{noun}}} {tail}"


def table(nouns=NOUNS[:4], source_tail="by the door"):
    """Its first two families are for development."""
    rows = [(noun, prompt(noun), prompt(f"{noun}s", source_tail), "is", "are") for noun in nouns]
    pairs = pd.DataFrame(rows, columns=["family", "base", "source", "base_answer", "source_answer"])
    return pairs.assign(split=["dev"] * 2 + ["test"] * (len(pairs) - 2))


def folder(name, pairs, settings=SWAP, fraction=0.01):
    Path(name).mkdir(parents=True)
    pairs.to_csv(Path(name, "pairs.csv"), index=False)
    write(Path(name, "study.toml"), f"{settings}\n[gate]\nfraction = {fraction}\n")
    return name


def forecast(name, pairs, model, settings=SWAP):
    """What `check` says of a study in a project of its own, which has only the ledger to go by."""
    said = str(study.check(study=folder(name, pairs, settings), model=model, run=f"{name}/runs/a"))
    return re.search(r"would be stamped .*", said)[0]


def confirmed(name, pairs, model, settings=SWAP):
    return study.confirm(study.dev_gate(f"runs/{name}", study=folder(name, pairs, settings), model=model))


def test_an_ablation_is_not_new_for_a_new_source(model):
    # Its two development prompts have opposite answers, so that any model gets one right.
    alone = table().drop(columns="source").assign(base_answer=["is", "are"] * 2, source_answer=["are", "is"] * 2)
    assert confirmed("first", alone, model(), ABLATION).patching.attrs["evidence"] == "confirmatory"
    again = confirmed("again", table(), model(), ABLATION).patching.attrs
    assert again["evidence"] == "exploratory"
    assert "poet, dean (the run first, on this model, which patched the same prompts)" in again["deviations"]
    shutil.rmtree("runs")
    repaired = table(source_tail="by the window").assign(family=list("wxyz"))
    assert "exploratory" in forecast("repaired", repaired, model(), ABLATION)


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_surprisal_gives_away_a_baseline_hypothesis_and_no_other(is_a_copy):
    unloaded = tiny.save(tiny.build("llama", num_hidden_layers=3), Path("model"))
    scored_on = shutil.copytree(unloaded, "copy") if is_a_copy else unloaded
    if is_a_copy:
        write("copy/notes.json", "{}")
    write("sentences.txt", "The poet by the door is asleep.\nThe poets by the door are asleep.\n")
    ok("surprisal", "--items", "sentences.txt", "--model", scored_on, "--run", "elsewhere/read")
    run = study.register("runs/a", study=folder("behaviour", table(), BASELINE), model=unloaded)
    plan = (run.path / "preregistration.md").read_text()
    assert "No look" not in plan and ("the stamp may be exploratory" in plan) == is_a_copy
    attrs = study.confirm(study.dev_gate(run)).patching.attrs
    assert attrs["evidence"] == "exploratory" and "poet (the run" in attrs["deviations"]
    assert "give away a `baseline` hypothesis" in attrs["deviations"]


def test_a_surprisal_map_is_a_look_at_the_prompts_that_it_patched(model):
    rows = [(noun, f"As the {noun} hid the dean left.", f"As the {noun} hid, the dean left.", "left") for noun in NOUNS]
    items = pd.DataFrame(rows, columns=["item", "ambiguous", "unambiguous", "disambiguator"])
    items[1:3].assign(construction="NPZ").to_csv("items.csv", index=False)
    ok("surprisal", "--items", "items.csv", "--model", model(), "--run", "elsewhere/read")
    rows = [(noun, f"As the {noun} {{verb:hid}} the dean", f"As the {noun} {{verb:hid,}} the dean") for noun in NOUNS]
    pairs = pd.DataFrame(rows, columns=["family", "base", "source"]).assign(answer="left", split=["dev", "test"] * 4)
    said = forecast("before", pairs, model(), 'sites = ["end@2"]')
    assert "stamped confirmatory" in said and "`surprisal` has scored these families' sentences" in said
    ok("surprisal", "--run", "elsewhere/read", "--map")
    said = forecast("after", pairs, model(), 'sites = ["end@2"]')
    assert "stamped exploratory" in said and "earlier study: pilot (" in said


def test_a_failed_gate_is_in_the_finding_with_the_rows_that_went(model):
    pairs = pd.concat([table(), table().assign(base=lambda rows: rows["base"] + " that")], ignore_index=True)
    failed = study.dev_gate("runs/failed", study=folder("all", pairs, fraction=1.0), model=model())
    assert "gate failed" in failed.state
    run = confirmed("trimmed", pairs.drop(index=[4, 5]), model())
    said, margins = answer(analysis.open_run(run.path)), run.patching["margin"]
    accuracy = f"it is right on {(margins > 0).sum().item()} of the 8 prompts of the confirmation families"
    assert "failed an earlier gate" in said.finding.sentences[-1] and accuracy in said.finding.sentences[-1]
    assert "Of its 8 rows, 2 went or changed since: in guard, pilot (rows 6 and 7)" in " ".join(said.warnings)
    shutil.rmtree("runs")
    assert "failed an earlier gate" in forecast("later", pairs.drop(index=[4, 5]), model())
    assert "failed" not in forecast("other-model", pairs, model("gpt2"))


@pytest.mark.parametrize("names", [["1", "2", "3", "4"], ["item_01", "item_02", "item_03", "item_04"]])
def test_new_sentences_under_the_same_numbers_are_unseen(model, names):
    confirmed("first", table().assign(family=names), model())
    fresh = table().assign(family=names).replace("door", "old window", regex=True)
    assert "stamped confirmatory" in forecast("fresh", fresh, model(), 'sites = ["subject@2"]')


def test_a_name_that_only_ends_in_a_number_is_still_a_name(model):
    named = table().assign(family=[f"{noun}_{number}" for number, noun in enumerate(NOUNS[:4])])
    confirmed("first", named, model())
    assert "stamped exploratory" in forecast("reworded", named.replace("door", "window", regex=True), model())


def test_an_amendment_discloses_namesakes(model):
    study.amend(confirmed("first", table().assign(family=list("1234")), model()), "next", "new sentences")
    table().assign(family=list("1234")).replace("door", "window", regex=True).to_csv("next/pairs.csv", index=False)
    said = str(study.check(study="next", model=model()))
    assert "stamped confirmatory" in said and "same numbers, and these count as new: 3, 4" in said


def test_a_family_that_crosses_the_split_is_named_with_the_remedy(model):
    pairs = table(NOUNS).drop(columns="split")
    gated = study.dev_gate("runs/all", study=folder("all", pairs), model=model())["development"]["family"].values
    said = forecast("fewer", pairs[pairs["family"].isin(gated)], model())
    moved = re.search(r"crossed the split: (.*?)\.", said)[1].split(", ")
    assert "stamped exploratory" in said and "patchstudy amend" in said and len({*moved} & {*gated}) == len(moved) == 2


def test_a_disclosure_counts_the_families_and_names_the_model(model):
    confirmed("first", table(), model("gpt2"))
    others = table([*NOUNS[4:6], "poet", *NOUNS[6:]])
    said = confirmed("second", others, model()).patching.attrs["deviations"]
    assert f"The run first scored 1 of the 3 confirmation families on {model('gpt2')}: poet" in said


def test_a_ledger_of_format_3_keeps_its_looks_and_their_studies(monkeypatch):
    stored_runs("3-rules")
    monkeypatch.setenv("PATCHSTUDY_LEDGER", str(Path("ledger.sqlite").resolve()))
    for name in ("ablation", "named"):
        run = RunFolder(Path("confirmed", name))
        kind = kind_of(run)
        [seen] = sightings.sightings(kind, run)
        held_back = sightings.keys_of(kind.gated.families(run.design(kind), "confirmation"))
        looks = ledger.looks_at(held_back).items()
        found = {look.study: by_stage["confirmation"] for look, by_stage in looks if "confirmation" in by_stage}
        assert found == {seen.study: held_back}
    for place in ("confirmed", "gated"):
        shutil.rmtree(place)
    pairs = pd.read_csv("ablation/pairs.csv")
    repaired = pairs.assign(source=pairs["source"].str.replace("While", "As"), family=pairs["family"] + " again")
    assert "stamped exploratory" in forecast("repaired", repaired, "rehearsal")


def rearranged(pairs, rng):
    """The same base prompts, as another table might have them."""
    pairs = pairs.sample(frac=1, random_state=rng.randrange(100)).reset_index(drop=True)
    if rng.random() < 0.5:
        pairs["source"] = pairs["source"].str.replace("door", "gate")
    if rng.random() < 0.5:
        pairs["base"] = pairs["base"].str.replace("{subject:", "{noun:").str.replace("The", "the")
        pairs["source"] = pairs["source"].str.replace("{subject:", "{noun:").str.replace("The", "the")
    if rng.random() < 0.5:
        pairs = pairs.assign(construction="plain", note="anything")
    if rng.random() < 0.5:
        pairs = pairs.assign(base_answer="was", source_answer="were")
    change = rng.choice(["none", "turn", "drop"])
    if change == "turn":
        pairs = pairs.rename(columns={"base": "source", "source": "base"})
    return pairs.drop(columns="source") if change == "drop" else pairs


@pytest.mark.parametrize("seed", range(6))
def test_a_patched_prompt_is_never_unseen_and_an_unrelated_one_never_seen(model, seed):
    rng, loaded = random.Random(seed), study.load_model(model())
    nouns = rng.sample(NOUNS, 4)
    command = ["patch", "ablate", "one way", "explore", "map", "confirm"][seed]
    if command in ("patch", "ablate", "one way"):
        flags = {"ablate": {"edit": "zero"}, "one way": {"direction": "source_to_base"}}.get(command, {})
        study.patch(loaded, table(nouns), "subject@1", **flags)
        patched = nouns
    else:
        run = study.dev_gate("first/runs/a", study=folder("first/study", table(nouns)), model=loaded)
        {"explore": study.explore, "map": study.map_sites, "confirm": study.confirm}[command](run)
        patched = nouns if command == "confirm" else nouns[:2]
        shutil.rmtree("first")

    for number in range(5):
        # A gate's unpatched look at a pair counts too, so those prompts are left to other tests.
        held_back = [noun for noun in NOUNS if command != "confirm" or noun not in nouns[:2]]
        pairs = table(["owner", "pupil", *rng.sample(held_back, 4)])
        names = rng.sample([f"{rng.choice(['', 'item '])}{count}" for count in range(6)], 6)
        expected = {name for name, noun in zip(names, pairs["family"], strict=True) if noun in patched}
        pairs = rearranged(pairs.assign(family=names), rng)
        said = forecast(f"later-{number}", pairs, loaded, ABLATION.replace("subject", "end"))
        seen = {name for listed in re.findall(r"earlier study: (.*?) \(", said) for name in listed.split(", ")}
        assert seen == expected and ("exploratory" in said) == bool(expected), (number, said)
