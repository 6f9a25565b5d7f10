"""Dictionaries that SAELens 6.61 saved, against its own arithmetic. `dictionaries/save.py` made them."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from patchstudy.study import Patch
from patchstudy.traces import feature_kernel
from patchstudy.traces.plans.dictionaries import coder


@pytest.mark.parametrize("name", ["standard", "centred", "topk", "rescaled", "jumprelu"])
def test_features_are_those_of_saelens(name):
    folder = Path(__file__).parent / "dictionaries" / name
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    [site] = Patch("end@1.mlp.feature.0", dictionary=folder).named_sites
    weights = coder(site.place.dictionary)
    features = feature_kernel.encode(weights, expected["states"])
    decoded = feature_kernel.decode(weights, features) + weights["weights"]["b_dec"]
    assert 0 < features.count_nonzero() < features.numel()
    torch.testing.assert_close((features, decoded), (expected["features"], expected["decoded"]), atol=1e-4, rtol=0)
