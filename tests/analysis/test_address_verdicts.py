"""The readers on planted geometry, and the verdicts on the authors' published table."""

import tomllib

import numpy as np
import pytest
import xarray as xr
from scipy import linalg, stats
from sklearn import decomposition, linear_model, metrics, pipeline, preprocessing

from patchstudy.analysis.address import readers, summary, verdicts
from support import ADDRESS

RULE = tomllib.loads((ADDRESS / "study.toml").read_text())["verdicts"]
SHAPE = (8, 2, 60)  # entities, relations, wordings


def signal(rng, width=12, noise=0.3, shape=SHAPE):
    entities, relations = rng.normal(size=(shape[0], 1, 1, width)), rng.normal(size=(1, shape[1], 1, width))
    states = entities + relations + noise * rng.normal(size=(*shape, width))
    return states - states.mean(axis=(0, 1, 2))


def read(*layers, kept=True):
    labels = {
        dim: [f"{dim}{i}" for i in range(size)] for dim, size in zip(summary.PROMPT, layers[0].shape, strict=False)
    }
    dataset = xr.Dataset(
        {
            "state": ((*summary.PROMPT, "layer", "unit"), np.stack(layers, axis=-2)),
            "kept": (summary.PROMPT, np.broadcast_to(kept, layers[0].shape[:3])),
            "reader_threshold": ("component", [0.85, 0.40, 0.30]),
        },
        {**labels, "layer": [1, 2], "component": summary.COMPONENTS},
    )
    dataset = dataset.assign(readers.fit(dataset, [1, 2], readers.Settings()))
    return dataset.assign(summary.accuracies(dataset))


def judge(found, component="entity"):
    own = found.sel(component=component)
    findings = verdicts.representational(
        own["reader_accuracy"], own["transfer_accuracy"], own["reader_threshold"].item(), RULE
    )
    return [verdict for verdict, _ in findings], own["transfer_accuracy"].sel(source=1, target=2).to_series()


def test_a_planted_rotation_is_recovered_by_procrustes_and_by_no_control():
    rng = np.random.default_rng(0)
    # Wording varies most, as in real states. Where the class does, a noise target refits much of the reader.
    clear = np.concatenate([signal(rng), 4 * rng.normal(size=(*SHAPE, 12))], axis=-1)
    blurred = clear + 0.4 * rng.normal(size=clear.shape)
    conditions, transfer = judge(read(blurred, 5 * clear @ stats.ortho_group.rvs(24, random_state=1)))
    assert conditions == ["pass", "pass", "pass"]
    assert transfer["procrustes"] > 0.85 and transfer.drop("procrustes").max() < 0.4
    assert transfer["norm_only"] == transfer["identity"]


def test_a_planted_shift_is_explained_by_mean_shift():
    rng = np.random.default_rng(0)
    states = signal(rng)
    conditions, transfer = judge(read(states + 6 * rng.normal(size=12), states + 2 * rng.normal(size=12)))
    assert transfer["mean_shift"] > 0.95 and transfer["identity"] < 0.5
    assert conditions[2] == "fail"


@pytest.mark.parametrize("component", summary.COMPONENTS)
def test_noise_is_unresolved_and_its_transfer_is_withheld(component):
    conditions, transfer = judge(read(*np.random.default_rng(0).normal(size=(2, *SHAPE, 12))), component)
    assert conditions == ["unresolved"] * 3 and transfer.isna().all()


def test_with_few_prompts_the_answers_are_those_of_a_plain_pipeline_and_a_full_procrustes():
    rng = np.random.default_rng(0)
    source, target = (signal(rng, 200, 4.0, (8, 2, 12)) + 1 for _ in range(2))
    kept = rng.random((8, 2, 12)) < 0.8
    found = read(source, target, kept=kept).sel(component="entity")
    fold = np.broadcast_to(np.random.default_rng(0).permutation(12) % 3, kept.shape)
    truth, same, mapped = np.indices(kept.shape)[0], np.zeros(kept.shape), np.zeros(kept.shape)
    for held_out in range(3):
        train, test = kept & (fold != held_out), kept & (fold == held_out)
        steps = preprocessing.Normalizer(), decomposition.PCA(min(128, train.sum())), linear_model.RidgeClassifier()
        reader = pipeline.make_pipeline(*steps).fit(target[train], truth[train])
        rotation, _ = linalg.orthogonal_procrustes(source[train], target[train])
        same[test], mapped[test] = reader.predict(target[test]), reader.predict(source[test] @ rotation)
    ours = (
        found["reader_accuracy"].sel(layer=2),
        found["transfer_accuracy"].sel(transform="procrustes", source=1, target=2),
    )
    for accuracy, answers in zip(ours, (same, mapped), strict=True):
        assert 0.3 < accuracy < 0.99
        assert accuracy.item() == pytest.approx(metrics.balanced_accuracy_score(truth[kept], answers[kept]))


def published(*rows):
    """Figures from the ADDRESS-BUILD-1 run of chrishayuk/larql, on Gemma 3 4B."""
    return xr.DataArray(list(rows), {"arm": summary.ARMS[-len(rows) :], "layer": [8, 12, 16, 20, 24, 28, 30]})


RETENTION = published(
    [0.56, 0.58, 0.96, 1, 0.96, 0.98, 0.96],
    [0.54, 0.60, 0.96, 0.96, 0.69, 0, 0],
    [0.22, 0.22, 0.22, 0, 0, 0, 0],
    [0.17, 0.15, 0.15, 0, 0, 0, 0],
)


@pytest.mark.parametrize(("component", "second"), [("entity", "fail"), ("binding", "fail"), ("relation", "pass")])
def test_the_authors_table_passes_1_and_3_and_fails_2_for_t2(component, second):
    found = verdicts.causal(RETENTION.sel(layer=slice(0, 27)), verdicts.RIVALS[component], RULE)
    assert [verdict for verdict, _ in found] == ["pass", second, "pass"]


def test_the_endpoint_band_is_kept_out_of_the_verdicts():
    band = verdicts.endpoint_band(published([0, 0, 0, 0, 0.2, 0.9, 0.85]), RULE["endpoint"])
    assert band["layer"][band].values.tolist() == [28, 30]
    blank = xr.DataArray(np.nan, {"component": ["entity"], "layer": band["layer"].values}, ["component", "layer"])
    table = xr.Dataset(
        {"retention": RETENTION, "endpoint_band": band, "reader_accuracy": blank, "transfer_accuracy": np.nan},
        {"source": band["layer"].values, "reader_threshold": 0.4},
    )
    assert verdicts.verdicts(table, RULE)["verdict"].sel(condition="2") == "fail"
    assert verdicts.verdicts(table.assign(endpoint_band=band & False), RULE)["verdict"].sel(condition="2") == "pass"


def test_value_transport_is_read_from_the_donor_answer_rate():
    rates = published([0, 0, 0, 0, 0.12, 1, 1], [0.30, 0.39, 0.61, 0.83, 1, 0.96, 0.96], [0] * 7)
    reading = verdicts.transport(RETENTION.sel(arm=rates["arm"]), rates)
    assert reading.sel(arm="T2", layer=[20, 28]).values.tolist() == ["answer retained", "value transport"]
    assert reading.sel(arm="T3", layer=8) == "address-level incompatibility"


def test_t1_is_never_read_as_transport_since_its_donors_answer_is_the_recipients():
    retention = RETENTION.where(RETENTION["arm"] != "T1", 0.4)
    reading = verdicts.transport(retention, retention.where(retention["arm"] == "T1", 0.9))
    assert set(reading.sel(arm="T1").values) == {"answer lost"}
    stored = xr.Dataset({"transport": reading.where(reading["arm"] != "T1", "value transport")})
    xr.testing.assert_equal(verdicts.with_t1_relabelled(stored)["transport"], reading)


@pytest.mark.parametrize(
    ("t1", "passes", "expected"),
    [
        ([0.9, 1], 0, "already neutral: the address is established earlier than supposed"),
        ([0.2, 0.8], 0, "never neutral before the endpoint band: trajectories stay distinct"),
        ([0.5, 1], 5, "progressive construction through changing representations supported"),
        ([0.5, 1], 4, "progressive functional convergence supported, changing charts unresolved"),
        ([0.5, 1], 3, "progressive functional convergence supported, changing charts unresolved"),
        ([0.5, 1], 2, "unresolved"),
        ([0.5, 1], 1, "unresolved"),
    ],
)
def test_the_records_outcomes(t1, passes, expected):
    findings = [("pass" if index < passes else "fail", "") for index in range(6)]
    assert verdicts.outcome(np.array(t1), findings, RULE) == expected
