import numpy as np
import pytest
import torch

from patchstudy.study.address import prompts
from patchstudy.study.address.kind import ADDRESS as KIND
from patchstudy.study.measure.models import Model
from patchstudy.traces import tap_kernel
from support import ADDRESS, edit, events, load, ok, reference, refused, rows, write


def test_arms_agree_with_hooks_on_each_blocks_input(addressed, geographer):
    result, hooked = load(addressed, "address"), reference.Hooked(geographer)
    encode = hooked.tokenizer.encode
    for text in result["recipient"].values[::8]:
        clean, _ = hooked.forward(encode(text))
        for arm, layer in np.ndindex(4, result.sizes["layer"]):
            cell = result.sel(recipient=text).isel(arm=arm, layer=layer)
            site = {"layer": cell["layer"].item(), "at": -1, "before": True}
            _, state = hooked.forward(encode(cell["donor_prompt"].item()), **site)
            logp, target = hooked.forward(encode(text), state=state, **site)[0][-1], cell["target_token"].item()
            margin = logp[target] - logp.index_fill(0, torch.tensor(target), -torch.inf).max()
            expected = [(clean[-1].exp() * (clean[-1] - logp)).sum(), margin, logp[cell["donor_token"].item()]]
            assert [cell[name].item() for name in ("kl", "target_margin", "donor_logp")] == pytest.approx(
                [value.item() for value in expected], abs=1e-4
            )
            assert cell["top_token"] == logp.argmax().item()
    assert result["kl"].max() > 1


def test_a_blocks_input_is_the_previous_blocks_output(addressed, geographer):
    cell, hooked = load(addressed, "address").isel(entity=0, relation=0, wording=0), reference.Hooked(geographer)
    tokens = hooked.tokenizer.encode(cell["prompt"].item())
    assert cell["layer"].values.tolist() == [1, 2, 3, 4]
    for layer in (1, 2, 3, 4):
        _, entering = hooked.forward(tokens, layer=layer, at=-1, before=True)
        assert torch.equal(entering, hooked.forward(tokens, layer=layer - 1, at=-1)[1])
        np.testing.assert_allclose(cell["state"].sel(layer=layer), entering, atol=1e-4)


def test_the_entity_splice_agrees_with_hooks_and_the_whole_matrix_gives_the_donor(addressed, geographer):
    result, hooked = load(addressed, "address"), reference.Hooked(geographer)
    assert (result["splice_donor_answer_rate"].sel(splice_arm="whole_matrix") == 1).all()
    for text in result["splice_recipient"].values[::8]:
        cell = result.sel(splice_recipient=text, splice_arm="entity_tokens", layer=2)
        own, donor = hooked.tokenizer.encode(text), hooked.tokenizer.encode(cell["splice_donor_prompt"].item())
        [at] = np.flatnonzero(np.array(own) != donor)
        _, state = hooked.forward(donor, layer=2, at=at, before=True)
        logp, _ = hooked.forward(own, layer=2, at=at, state=state, before=True)
        assert cell["splice_donor_logp"].item() == pytest.approx(
            logp[-1, cell["splice_donor_token"].item()].item(), abs=1e-4
        )


def test_donors_are_what_their_arms_require(addressed):
    result = load(addressed, "address")
    facts = result[["prompt", "kept", "answer"]].to_dataframe().reset_index().set_index("prompt")
    assert result.sizes["recipient"] == 48
    for text in result["recipient"].values:
        own, donors = facts.loc[text], facts.loc[result["donor_prompt"].sel(recipient=text).values]
        assert own["kept"] and donors["kept"].all()
        assert donors["wording"].nunique() == 1 and own["wording"] not in set(donors["wording"])
        assert (donors["entity"] == own["entity"]).tolist() == [True, False, True, False]
        assert (donors["relation"] == own["relation"]).tolist() == [True, True, False, False]
        assert (donors["answer"] == own["answer"]).tolist() == [True, False, False, False]


def test_the_result_keeps_the_contract_and_names_what_was_dropped(addressed):
    result = load(addressed, "address")
    assert result["retention"].dims == result["donor_answer_rate"].dims == ("arm", "layer")
    assert result["arm"].values.tolist() == ["T1", "T2", "T3", "T4"]
    assert (result["splice_floor"] == 0).all()
    assert not result["kept"].sel(entity="Iran", relation="capital").any()
    assert all({"units", "long_name"} <= set(variable.attrs) for variable in result.data_vars.values())
    medians = result["kl"].median("recipient")
    gap = medians.sel(arm=["T2", "T3"]).mean("arm") - medians.sel(arm="T1")
    np.testing.assert_allclose(result["gap"].sel(measure="G"), gap, atol=1e-12)
    ok("report", addressed)
    assert "The capital city of Iran is" in (addressed / "report.html").read_text()
    assert "audit passed" in ok("audit", addressed)


def test_a_splice_floor_above_zero_stops_the_run_before_any_arm(geographer, monkeypatch):
    patch = tap_kernel._patch
    monkeypatch.setattr(tap_kernel, "_patch", lambda *args: (patch(*args)[0] * (1 + 2e-7), patch(*args)[1]))
    assert "splice floor" in refused("address", "--run", "run", "--model", geographer)
    assert not events("run", "result")


def test_a_model_that_lacks_the_facts_is_refused_with_its_accuracy(model):
    assert "answers 0 of 288 prompts" in refused("address", "--model", model())


@pytest.mark.slow
def test_users_facts_and_too_few_wordings_for_the_binding_reader(geographer):
    facts = write("facts.csv", "\n".join((ADDRESS / "facts.csv").read_text().splitlines()[:10]).replace(",", ";"))
    wordings = write("wordings.txt", "\r\n\r\n".join((ADDRESS / "wordings.txt").read_text().splitlines()[:3]))
    shown = ok("address", "--run", "run", "--model", geographer, "--facts", facts, "--wordings", wordings)
    result = load("run", "address")
    assert (result.sizes["entity"], result.sizes["wording"]) == (9, 3)
    assert "The binding reader was refused" in shown and "Other materials" in shown
    assert result["verdict"].sel(component="binding", condition="4") == "unresolved"
    ok("export", "run")


def test_the_continent_option_puts_an_example_before_every_prompt(geographer):
    checkpoint = Model.named(str(geographer)).checkpoint()
    facts = prompts.build(KIND.parse(KIND.gather(), {"continent": True, "entity_splice": True}), checkpoint).values
    fact = next(f for f in facts if f.text.endswith("\nThe continent of Japan is"))
    assert (fact.text.split("\n")[0], fact.answer) == ("The continent of Kenya is Africa.", "Asia")
    assert [checkpoint.tokenizer.decode([fact.prompt.tokens[at]]) for at in fact.entity_at] == [" Japan"]
    assert len(facts) == len(rows((ADDRESS / "facts.csv").read_text())) * 3 * 12


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("wordings.txt", "As for {entity}", "As for it", "row 12 must hold {entity}"),
        ("facts.csv", "Iran", "japan", "row 13 repeats the entity"),
        ("study.toml", "recipients = 48", "recipients = 12", "recipients = 12"),
    ],
)
def test_a_faulty_study_is_refused_by_row_or_key(geographer, name, old, new, words):
    ok("init", "study", "--study", "address")
    edit(f"study/{name}", old, new)
    assert words in refused("address", "--study", "study", "--model", geographer)


def test_a_run_resumes_without_its_flags_and_can_be_checked_and_amended(addressed, geographer):
    assert "whole_matrix" in ok("address", "--run", addressed)
    assert "the choice continent" in refused("address", "--run", addressed, "--continent")
    assert "All 288 prompts align" in ok("check", "--run", addressed)
    assert "patchstudy address --study child" in ok("amend", addressed, "child", "--reason", "fewer wordings")
    write("child/wordings.txt", "\n".join((ADDRESS / "wordings.txt").read_text().splitlines()[:3]))
    assert "All 72 prompts align" in ok("check", "--study", "child", "--model", geographer)
    assert "patchstudy address" in refused("dev-gate", "--study", "child", "--model", geographer)
    assert "An amendment of ADDRESS-BUILD-1: fewer wordings" in ok("address", "--study", "child", "--model", geographer)
