"""What is stamped confirmatory: each habit that could gain or lose the stamp, and random sequences of them."""

import errno
import hashlib
import os
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from patchstudy import study
from patchstudy.study.record.folder import source
from patchstudy.traces.engine import Engine
from support import (
    edit,
    events,
    fail_on_call,
    load,
    ok,
    refused,
    set_families,
    set_site,
    stored_runs,
    throw,
    tiny_study,
    write,
)


@pytest.fixture(scope="module", autouse=True)
def _rehearsal_stays_loaded():
    held = [study.load_model("rehearsal")]
    yield
    held.clear()


def gate(name, model="rehearsal", folder="runs"):
    return study.dev_gate(f"{folder}/{name}", study=name, model=model).outlook


def confirm(name, folder="runs"):
    attrs = study.confirm(f"{folder}/{name}").patching.attrs
    return attrs["evidence"], attrs["deviations"]


def amend(parent, name, site=None, reason="a reason"):
    ok("amend", parent, name, "--reason", reason)
    if site is not None:
        set_site(name, site)


def gate_parent():
    gate(tiny_study("parent"))


def confirm_parent():
    gate_parent()
    confirm("parent")


@pytest.fixture
def parent(once):
    once(gate_parent)
    return "runs/parent"


@pytest.fixture
def confirmed_parent(once):
    once(confirm_parent)
    return "runs/parent"


@pytest.mark.parametrize("folders", [("runs", "runs"), ("here", "far/there")], ids=["neighbours", "apart"])
@pytest.mark.slow
def test_of_two_amendments_with_other_sites_only_the_first_confirms(parent, folders):
    for name, site, folder in zip("ab", (1, 2), folders, strict=True):
        amend(parent, name, site)
        assert "would be stamped confirmatory" in gate(name, folder=folder)
    assert confirm("a", folders[0])[0] == "confirmatory"
    assert "would be stamped exploratory" in ok("check", "--run", f"{folders[1]}/b")
    evidence, deviations = confirm("b", folders[1])
    assert evidence == "exploratory" and "a, on this model, with another study or site" in deviations
    assert confirm("parent")[0] == "exploratory"  # after its children


def test_a_study_edited_after_its_confirmation_is_a_second_look(confirmed_parent):
    set_site("parent", 2)
    assert "would be stamped exploratory" in ok("check", "--study", "parent", "--model", "rehearsal")
    assert "would be stamped exploratory" in ok("dev-gate", "--study", "parent", "--model", "rehearsal")
    assert "EXPLORATORY" in ok("confirm")


def test_the_same_study_again_and_another_model_are_disclosed(confirmed_parent, twins):
    edit(
        f"{tiny_study('again')}/study.toml",
        'name = "V4"\ntime_limit_minutes = 30',
        'name = "B"\ntime_limit_minutes = 9',
    )
    gate("again")
    evidence, deviations = confirm("again")
    assert evidence == "confirmatory"
    assert "The run parent scored 2 of the 2 confirmation families on rehearsal, for the same study" in deviations
    amend(confirmed_parent, "real", 1)
    gate("real", twins[0])
    evidence, deviations = confirm("real")
    assert evidence == "confirmatory" and "these families" not in deviations  # rehearsals do not count
    gate(tiny_study("other"), twins[1])
    evidence, deviations = confirm("other")
    assert evidence == "confirmatory" and f"real scored 2 of the 2 confirmation families on {twins[0]}" in deviations


def test_a_model_is_the_same_by_its_weights(twins):
    gate(tiny_study("first"), twins[0])
    confirm("first")
    write(shutil.copytree(twins[0], Path("copy")) / "notes.txt", "which changes the folder's hash")
    set_site(tiny_study("second"), 2)
    assert "would be stamped exploratory" in gate("second", "copy")
    assert confirm("second")[0] == "exploratory"


def test_a_family_is_the_same_by_its_content(confirmed_parent):
    held_back = load(confirmed_parent, "confirmation")["family"].values

    def forecast(change):
        shutil.rmtree("next", ignore_errors=True)
        set_site(tiny_study("next"), 2)
        rows = [line.split(",") for line in Path("next/families.csv").read_text().splitlines()]
        write("next/families.csv", "\n".join(";".join(change(r) if r[0] in held_back else r) for r in rows))
        return ok("check", "--study", "next", "--model", "rehearsal")

    assert "stamped exploratory" in forecast(lambda r: [r[0], r[2], r[1], r[3], r[4], "someone"])
    assert "stamped confirmatory" in forecast(lambda r: [r[0], "queen", "knight", *r[3:]])


def test_materials_given_beside_a_lineage_bring_it(confirmed_parent):
    amend(confirmed_parent, "child")
    shutil.rmtree(confirmed_parent)
    ok("dev-gate", "--families", "child/families.csv", "--model", "rehearsal")
    shown = ok("confirm")
    assert "EXPLORATORY" in shown and "An ancestor could not be found" in shown


def test_a_confirmation_that_another_overtakes_is_a_second_look(twins, monkeypatch):
    gate(tiny_study("parent"), twins[0])  # a model that is held would make one wait for the other
    set_site(tiny_study("rival"), 2)
    gate("rival", twins[0])
    fail_on_call(monkeypatch, Engine, "score", [1], lambda: study.confirm("runs/rival"))
    assert study.confirm("runs/parent").patching.attrs["evidence"] == "exploratory"
    assert load("runs/rival", "confirmation").attrs["evidence"] == "confirmatory"


def test_a_neighbour_that_is_damaged_is_named_or_still_counts(confirmed_parent, monkeypatch):
    history = Path(confirmed_parent, "history.jsonl")
    history.write_text("".join(line for line in history.read_text().splitlines(True) if "confirmation" not in line))
    set_site(tiny_study("next"), 2)
    assert "stamped exploratory" in gate("next")
    history.write_text("{\n")
    assert "stamped exploratory" in gate("next")  # the ledger remembers
    monkeypatch.setenv("PATCHSTUDY_LEDGER", "another-machine")
    assert "the run parent is damaged" in gate("next")


def test_an_edited_frozen_copy_does_not_make_a_second_site_the_same_study(confirmed_parent):
    set_site(f"{confirmed_parent}/frozen", 1)
    shown = ok("dev-gate", "--run", "runs/next", "--study", f"{confirmed_parent}/frozen", "--model", "rehearsal")
    assert "stamped exploratory" in shown


def test_the_same_block_written_another_way_is_the_same_site(confirmed_parent):
    set_site(tiny_study("again"), 3)
    assert "stamped confirmatory" in gate("again")


def test_relatives_are_found_after_a_renaming_and_a_lost_one_is_named(parent, monkeypatch):
    ok("map", "--region", "first")
    amend(parent, "child", 1)
    Path(parent).rename("runs/pilot")
    gate("child", folder="amended")
    Path("amended/child").rename("amended/renamed")
    evidence, deviations = confirm("renamed", "amended")
    assert evidence == "confirmatory" and "An ancestor's `map` patched" in deviations and "found" not in deviations
    assert "stamped exploratory" in ok("check", "--run", "runs/pilot")
    shutil.rmtree("amended")
    assert "stamped exploratory" in ok("check", "--run", "runs/pilot")  # the ledger remembers
    monkeypatch.setenv("PATCHSTUDY_LEDGER", "another-machine")
    assert "an amendment of this run could not be found" in ok("check", "--run", "runs/pilot")


def test_an_amendment_keeps_each_family_on_its_side(parent):
    before = set(load(parent, "development")["family"].values)
    amend(parent, "child")
    set_families("child", range(8))
    edit("child/study.toml", 'split = "gps-v4:"', 'split = "other:"')
    gate("child")
    assert confirm("child")[0] == "confirmatory"
    after, old = set(load("runs/child", "development")["family"].values), {"assisted", "praised", "followed", "warned"}
    assert after & old == before and len(after) == 4
    assert "audit passed" in ok("audit", "runs/child")


@pytest.mark.parametrize(("call", "evidence"), [(2, "confirmatory"), (3, "exploratory")])
def test_an_interruption_uses_up_only_the_families_that_were_saved(parent, monkeypatch, call, evidence):
    fail_on_call(monkeypatch, Engine, "score", [call], throw(KeyboardInterrupt()))
    refused("confirm", "--run", parent, "--batch-size", 1)
    amend(parent, "child", 2)
    gate("child")
    found, deviations = confirm("child")
    assert found == evidence
    assert sum(name in deviations for name in load("runs/child", "confirmation")["family"].values) == call - 2


@pytest.mark.parametrize(("edited", "calls"), [("analysis/v4/figures.py", 2), ("traces/kernel.py", 3)])
def test_only_an_edit_that_can_change_a_score_discards_saved_ones(parent, monkeypatch, edited, calls):
    with monkeypatch.context() as patch:
        fail_on_call(patch, Engine, "score", [3], throw(KeyboardInterrupt()))
        refused("confirm", "--run", parent, "--batch-size", 1)
    changed = source.files() | {edited: source.files()[edited] + b"\n"}
    monkeypatch.setattr(source, "files", lambda: changed)
    made = fail_on_call(monkeypatch, Engine, "score", [], None)
    ok("confirm", "--run", parent, "--batch-size", 1, "--disclose", "an edit")
    assert len(made) == calls


@pytest.mark.parametrize("first", [1, 3, 5, 7])
def test_amend_on_a_full_disk_leaves_nothing_and_can_be_repeated(passed, monkeypatch, first):
    with monkeypatch.context() as patch:
        fail_on_call(patch, os, "fsync", range(first, 99), throw(OSError(errno.ENOSPC, "No space left on device")))
        assert "disk is full" in refused("amend", passed, "child", "--reason", "why")
    assert not list(Path("child").iterdir())
    amend(passed, "child")


def test_an_amendment_inherits_reasons_and_the_position_bias_warning():
    tiny_study("one-sided")
    edit("one-sided/study.toml", 'patient = "second"', 'patient = "first"')
    edit("one-sided/study.toml", '"Who was {event}?"', '"Who {event} someone?"')
    warning = "every right answer is the first participant, so a position bias alone passes"
    assert warning in ok("check", "--study", "one-sided", "--model", "rehearsal")
    shown = ok("dev-gate", "--run", "runs/one-sided", "--study", "one-sided", "--model", "rehearsal")
    assert "PASSED" in shown and warning in shown
    amend("runs/one-sided", "child", reason="the first reason")
    shutil.copy(f"{tiny_study('fair')}/study.toml", "child")
    gate("child")
    amend("runs/child", "grandchild", reason="the second reason")
    gate("grandchild")
    evidence, deviations = confirm("grandchild")
    assert evidence == "confirmatory" and warning not in deviations
    for words in (
        "the first reason",
        "the second reason",
        "active/agent, active/patient passed only through a position",
    ):
        assert words in deviations


def test_a_reduced_attempt_that_scored_nothing_costs_no_stamp(twins, monkeypatch):
    from patchstudy.traces.backends.local import Local

    gate(tiny_study("parent"), twins[0])  # which is not held, so each stage loads it
    parent = "runs/parent"
    start = Local.__init__
    with monkeypatch.context() as patch:
        patch.setattr(Local, "__init__", lambda self, module, checkpoint: start(self, module.bfloat16(), checkpoint))
        fail_on_call(patch, Engine, "score", [1], throw(KeyboardInterrupt()))
        refused("confirm", "--run", parent, "--allow-reduced-precision")
    assert [event["reduced"] for event in events(parent, "observed")] == [False, True]
    assert confirm("parent")[0] == "confirmatory"


def test_a_stored_run_of_format_1_takes_part():
    stored_runs(1, "runs")
    shutil.copytree("runs/v4/frozen", "next")
    set_site("next", 2)
    assert "the run v4, on this model, with another study or site" in gate("next")
    amend("runs/v4", "child")
    assert "its ancestor, the run v4" in gate("child")


@dataclass
class Known:
    """All that the rules need of a run, kept without the product's help."""

    site: int
    seed: str
    sides: dict
    model: str
    ancestors: list
    scored: set = field(default_factory=set)
    spoiled: bool = False
    confirmed: bool = False

    def on(self, side):
        return sorted(name for name, its_side in self.sides.items() if its_side == side)

    def is_spoiled_by(self, other):
        if other is self or (other.model == "rehearsal" and self.model != "rehearsal"):
            return False
        same_study = (other.site, other.seed, other.sides) == (self.site, self.seed, self.sides)
        counts = any(other is each for each in self.ancestors) or (other.model == self.model and not same_study)
        return counts and bool(other.scored & set(self.on("confirmation")) - self.scored)


def expected_sides(events, seed, kept):
    new = sorted(set(events) - set(kept), key=lambda event: hashlib.sha256((seed + event).encode()).hexdigest())
    return kept | {event: ["development", "confirmation"][index >= len(new) / 2] for index, event in enumerate(new)}


@pytest.mark.slow
def test_random_sequences_get_the_stamp_that_the_rules_give(twins, tmp_path, monkeypatch):
    models = {str(name): study.load_model(name) for name in ("rehearsal", *twins)}
    stamps, steps = [], set()

    def start(rng, runs, parent=None):
        name, known = f"s{len(runs)}", runs.get(parent)
        if known:
            study.amend(f"runs/{parent}", name, "a reason")
        else:
            tiny_study(name)
        site, seed = rng.choice([3, 3, 2]), known.seed if known else rng.choice(["gps-v4:", "gps-v4:", "b:"])
        set_site(name, site)
        write(f"{name}/study.toml", Path(name, "study.toml").read_text().replace('"gps-v4:"', f'"{seed}"'))
        families = set_families(name, range(max(len(known.sides) if known else 0, rng.choice([4, 4, 4, 6]))))
        model = rng.choice([*models, *[str(twins[0])] * 2])
        expected = Known(site, seed, expected_sides(families, seed, known.sides if known else {}), model, [])
        expected.ancestors = [*known.ancestors, known] if known else []
        run = study.dev_gate(f"runs/{name}", study=name, model=model)
        assert run["development"]["family"].values.tolist() == expected.on("development")
        runs[name], expected.scored = expected, set(expected.on("development"))
        assert ("stamped exploratory" in run.outlook) == any(map(expected.is_spoiled_by, runs.values()))

    for seed in range(int(os.environ.get("SEQUENCES", 4))):
        rng, runs = random.Random(seed), {}
        (project := tmp_path / f"project-{seed}").mkdir()
        monkeypatch.chdir(project)
        monkeypatch.setenv("PATCHSTUDY_LEDGER", str(tmp_path / f"ledger-{seed}"))
        start(rng, runs)
        for number in range(14):
            waiting = [name for name, expected in runs.items() if not expected.confirmed]
            choices = ["edit", "amend", "move"]
            if waiting:
                choices += ["explore", "interrupt", *["confirm"] * 3]
            step = rng.choice(choices)
            steps.add(step)
            if step in ("edit", "amend"):
                start(rng, runs, rng.choice([*runs]) if step == "amend" else None)
            elif step == "move":
                monkeypatch.chdir(project := project.rename(tmp_path / f"moved-{seed}-{number}"))
            elif step == "explore":
                study.explore(f"runs/{rng.choice(waiting)}")
            else:
                expected = runs[name := rng.choice(waiting)]
                expected.spoiled |= any(map(expected.is_spoiled_by, runs.values()))
                if step == "confirm":
                    stamps.append(study.confirm(f"runs/{name}").patching.attrs["evidence"])
                    assert stamps[-1] == ("exploratory" if expected.spoiled else "confirmatory"), (seed, number)
                    expected.scored, expected.confirmed = set(expected.sides), True
                elif not expected.scored & set(expected.on("confirmation")):
                    call = rng.choice([1, 3])  # before any family is saved, or after one
                    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                        fail_on_call(patch, Engine, "score", [call], throw(KeyboardInterrupt()))
                        study.confirm(f"runs/{name}", batch_size=1)
                    expected.scored |= set(expected.on("confirmation")[: call // 3])
    assert len(steps) == 6 and min(map(stamps.count, ("confirmatory", "exploratory"))) >= 5, stamps
