"""Looks that no run at hand tells of: the ledger, and the wider sense of the same family."""

import multiprocessing
import os
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pytest

from patchstudy import study
from patchstudy.study.record.evidence import ledger
from support import invoke, load, ok, refused, stored_runs, write

NOUNS = ["guard", "pilot", "poet", "dean", "boxer", "baker", "farmer", "sailor"]


def table(held_back=NOUNS[2:4], opening="The", development=NOUNS[:2]):
    rows = [
        (
            noun,
            f"{opening} {{subject:{noun}}} by the door",
            f"{opening} {{subject:{noun}s}} by the door",
            "is",
            "are",
            split,
        )
        for split, nouns in (("dev", development), ("test", held_back))
        for noun in nouns
    ]
    return pd.DataFrame(rows, columns=["family", "base", "source", "base_answer", "source_answer", "split"])


def folder(name, site="subject@1", pairs=None):
    Path(name).mkdir(parents=True)
    (table() if pairs is None else pairs).to_csv(Path(name, "pairs.csv"), index=False)
    write(Path(name, "study.toml"), f"sites = {[site] if site else []}\n[gate]\nfraction = 0.01")
    return name


@pytest.fixture
def confirm(model):
    """Each study in a project of its own, so that no run has a neighbour."""

    def run(name, site="subject@1", pairs=None, architecture="llama"):
        gated = study.dev_gate(f"{name}/runs/a", study=folder(name, site, pairs), model=model(architecture))
        attrs = study.confirm(gated).patching.attrs
        assert f"would be stamped {attrs['evidence']}" in gated.outlook
        return attrs["evidence"], attrs["deviations"]

    return run


def test_a_look_counts_after_its_run_is_deleted_and_the_same_study_may_be_repeated(confirm):
    assert confirm("first")[0] == "confirmatory"
    shutil.rmtree("first")
    evidence, deviations = confirm("again")
    assert evidence == "confirmatory" and "llama, for the same study and site: poet, dean" in deviations
    evidence, deviations = confirm("other-model", "subject@2", architecture="gpt2")
    assert evidence == "confirmatory" and "scored 2 of the 2 confirmation families on a model in a" in deviations
    evidence, deviations = confirm("other-site", "subject@2")
    assert evidence == "exploratory" and "(not at hand), on this model, with another study" in deviations
    assert not any(word in ledger.location().read_bytes() for word in (b"guard", b"poet", b"door", b"llama", b"first"))


def test_a_reworded_family_is_the_same_and_another_under_its_name_is_not(confirm):
    confirm("first")
    assert confirm("reworded", pairs=table(opening="Then, the old"))[0] == "exploratory"
    others = table(NOUNS[4:6], development=NOUNS[6:]).assign(family=NOUNS[:4])
    assert confirm("other-words", pairs=others) == (
        "confirmatory",
        "The gate asks for 1.0% of the prompts, not the usual 75%",
    )


def test_a_notebooks_look_is_announced_and_counts(model, confirm, capsys):
    study.patch(model(), table().query("split == 'dev'"), "subject@2")
    assert "uses up" not in capsys.readouterr().err
    evidence, deviations = confirm("first")
    assert evidence == "confirmatory" and "development families were patched before by `study.patch`" in deviations
    study.patch(model(), table(NOUNS[4:6]), "subject@2")
    said = capsys.readouterr().err
    assert said.rindex("uses up 2 families that the table holds back") < said.rindex("Pairs, in groups")
    assert "stamped exploratory" in ok("check", "--study", folder("a", pairs=table(NOUNS[4:6])), "--model", model())
    evidence, deviations = confirm("second", pairs=table(NOUNS[4:6]))
    assert evidence == "exploratory" and "boxer, baker (`study.patch` on" in deviations


def test_surprisal_on_the_same_sentences_is_disclosed(model, confirm):
    study.word_surprisal(model(), ["The poets by the  door are asleep.", "The dean by the window is asleep."])
    evidence, deviations = confirm("first")
    assert evidence == "confirmatory" and deviations.endswith("these families' sentences on this model: poet")


def test_a_copy_of_a_gated_run_cannot_confirm_a_second_site(model):
    study.dev_gate("here/a", study=folder("study", site=None), model=model())
    shutil.copytree("here", "there")
    assert study.confirm("here/a", site="subject@1").patching.attrs["evidence"] == "confirmatory"
    assert study.confirm("there/a", site="subject@2").patching.attrs["evidence"] == "exploratory"


def test_a_run_from_before_the_ledger_counts_once_a_neighbour_has_met_it():
    stored_runs("2-rules")
    ok("dev-gate", "--study", "text", "--text", "words", "--model", "rehearsal", "--run", "confirmed/other")
    shutil.rmtree("confirmed")
    write("weights/study.toml", 'sites = ["subject@2"]')
    assert "stamped exploratory" in ok("check", "--study", "weights", "--model", "rehearsal", "--run", "new/a")


def test_a_ledger_that_cannot_be_used_is_disclosed_and_stops_nothing(confirm, monkeypatch):
    monkeypatch.setenv("PATCHSTUDY_LEDGER", str(write("notes.txt", "not a ledger, " * 100)))
    evidence, deviations = confirm("first")
    assert evidence == "confirmatory" and ledger.UNREADABLE in deviations and ledger.UNWRITABLE in deviations
    assert Path("notes.txt").read_text() == "not a ledger, " * 100


def test_a_notebook_says_when_its_look_cannot_be_recorded(model, monkeypatch, capsys):
    monkeypatch.setenv("PATCHSTUDY_LEDGER", str(write("notes.txt", "not a ledger, " * 100)))
    result = study.patch(model(), table(), "subject@1")
    assert capsys.readouterr().err.count(ledger.UNWRITABLE) == 1 and ledger.UNWRITABLE in result.attrs["deviations"]


def look_by(run, study="study"):
    return ledger.Look(run=run, study=study, revision="revision", weights=None, rehearsal=False)


@pytest.mark.parametrize(
    ("umask", "of_folder", "of_ledger"),
    [(0o002, 0o755, 0o664), (0o022, 0o2775, 0o664), (0o022, 0o755, 0o644), (0o022, 0o1777, 0o644)],
)
def test_a_lab_can_write_the_ledger_that_it_shares(monkeypatch, umask, of_folder, of_ledger):
    Path("lab").mkdir()
    Path("lab").chmod(of_folder)
    monkeypatch.setenv("PATCHSTUDY_LEDGER", "lab")
    before = os.umask(umask)
    try:
        ledger.record(look_by("run"), "map", ["key"])
    finally:
        os.umask(before)
    assert ledger.location().stat().st_mode & 0o777 == of_ledger


def test_a_search_may_have_more_keys_than_sqlite_takes_at_once():
    keys = {f"{number:016x}" for number in range(40_000)}
    ledger.record(look := look_by("run"), "map", keys)
    assert ledger.looks_at(keys) == {look: {"map": keys}}


def record_many(number):
    for index in range(25):
        ledger.record(look_by(f"{number}", f"{index}"), "map", ["shared", f"{number}-{index}"])


def test_several_processes_lose_no_look():
    processes = [multiprocessing.get_context("fork").Process(target=record_many, args=[number]) for number in range(4)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert len(ledger.looks_at(["shared"])) == 100 and [*ledger.looks_at(["3-7"]).values()] == [{"map": {"3-7"}}]


def test_confirm_cannot_override_a_preregistration_but_an_amendment_can(model):
    run = study.dev_gate(study.register("runs/a", study=folder("study"), model=model())).path
    for flags in (["--site", "subject@2"], ["--subspace", "mean"]):
        assert "patchstudy amend" in refused("confirm", "--run", run, *flags)
    assert not list(run.glob("[cs]*.nc"))
    study.amend(run, "next", "another site")
    write("next/study.toml", Path("next/study.toml").read_text().replace("@1", "@2"))
    assert study.confirm(study.dev_gate(study="next", model=model())).patching.attrs["evidence"] == "confirmatory"
    assert invoke("confirm", "--run", run, "--site", "subject@1").exit_code == 0  # which it names


@pytest.mark.slow
def test_a_result_says_that_it_explored_only_if_it_did(model):
    run = study.dev_gate("runs/a", study=folder("study", site=None), model=model())
    shutil.copytree("runs", "searched")
    said = study.confirm(run, site="subject@1").patching.attrs["deviations"]
    assert "given to `confirm` with no search on record" in said and "explor" not in said
    study.explore(study.map_sites("searched/a"), site="subject@2")
    day = load("searched/a", "map").attrs["created"][:10]
    said = study.confirm("searched/a", site="subject@1").patching.attrs["deviations"]
    assert "chosen after exploring" in said and f"at 8 sites, each one block's output, on {day}" in said
    assert "`explore` patched the development families at subject@2" in said


@dataclass
class Known:
    """All that the rules need of a run or a notebook's look, kept without the product's help."""

    model: str
    study: tuple | None  # its site, its wording and its families, or nothing for a notebook
    scored: set
    held_back: set = field(default_factory=set)
    path: Path | None = None  # while it waits for its confirmation

    def is_spoiled_by(self, other):
        is_rival = other is not self and other.model == self.model and other.study != self.study
        return is_rival and bool(other.scored & self.held_back)


@pytest.mark.slow
def test_random_habits_get_the_stamp_that_the_rules_give(model, tmp_path, monkeypatch):
    models = {name: model(name) for name in ("llama", "gpt2")}
    stamps, steps = [], set()
    for seed in range(int(os.environ.get("SEQUENCES", 4))):
        rng, known, finished = random.Random(seed), [], []
        monkeypatch.setenv("PATCHSTUDY_LEDGER", str(tmp_path / f"ledger-{seed}"))
        for number in range(16):
            waiting = [each for each in known if each.path]
            choices = ["gate", "gate", "reword", "patch"]
            if waiting:
                choices += ["confirm"] * 5 + ["move"]
            if finished:
                choices += ["delete"] * 2
            step = rng.choice(choices)
            steps.add(step)
            name, place = rng.choice([*models]), Path(f"{seed}/{rng.choice('abc')}/run-{number}")
            held_back = rng.choice([NOUNS[2:4], NOUNS[2:4], NOUNS[3:5], NOUNS[6:]])
            if step in ("gate", "reword"):
                site, opening = (
                    rng.choice(["subject@1", "subject@1", "subject@2"]),
                    {"gate": "The", "reword": "So the"}[step],
                )
                files = folder(f"{seed}/study-{number}", site, table(held_back, opening))
                run = study.dev_gate(place, study=files, model=models[name])
                known.append(expected := Known(name, (site, opening, *held_back), {*NOUNS[:2]}, {*held_back}, place))
                assert ("stamped exploratory" in run.outlook) == any(map(expected.is_spoiled_by, known)), (seed, number)
            elif step == "patch":
                noun = rng.choice(NOUNS)
                study.patch(models[name], table([], rng.choice(["The", "Then the"]), [noun]), "subject@3")
                known.append(Known(name, None, {noun}))
            elif step == "move":
                place.parent.mkdir(exist_ok=True)
                expected = rng.choice(waiting)
                expected.path = expected.path.rename(place)
            elif step == "delete":
                shutil.rmtree(finished.pop(rng.randrange(len(finished))))
            else:
                expected = rng.choice(waiting)
                stamps.append(study.confirm(expected.path).patching.attrs["evidence"])
                assert (stamps[-1] == "exploratory") == any(map(expected.is_spoiled_by, known)), (seed, number)
                finished.append(expected.path)
                expected.scored, expected.path = expected.scored | expected.held_back, None
    assert len(steps) == 6 and min(map(stamps.count, ("confirmatory", "exploratory"))) >= 4, stamps
