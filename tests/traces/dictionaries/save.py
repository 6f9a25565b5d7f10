"""Have SAELens save a small random dictionary of each kind here, with what its own `encode` and `decode` give.

SAELens pins transformers, so run this in an environment of its own.
"""

from pathlib import Path

import sae_lens
import safetensors.torch
import torch
from sae_lens.saes.sae import SAEMetadata

KINDS = {
    "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {}),
    "centred": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {"apply_b_dec_to_input": False}),
    "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 3}),
    "rescaled": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 3, "rescale_acts_by_decoder_norm": True}),
    "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig, {}),
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
for name, (kind, config, settings) in KINDS.items():
    loading = {"center_writing_weights": name == "centred"}
    metadata = SAEMetadata(hook_name="blocks.1.hook_mlp_out", model_from_pretrained_kwargs=loading)
    sae = kind(config(d_in=6, d_sae=12, metadata=metadata, **settings))
    for weight in sae.parameters():
        weight.normal_()
    folder = Path(__file__).parent / name
    sae.save_model(folder)
    states = torch.randn(10, 6) + 1
    features = sae.encode(states - states.mean(-1, keepdim=True) * (name == "centred"))
    expected = {"states": states, "features": features, "decoded": sae.decode(features)}
    safetensors.torch.save_file(expected, folder / "expected.safetensors")
