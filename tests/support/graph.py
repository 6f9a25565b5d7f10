"""A model's graph written out: each head attends by itself, from its own three inputs. Uses nothing from the product.

The blocks' arithmetic is described here by each architecture's name, apart from the product's own table.
"""

import contextlib
from functools import partial

import torch

from support.reference import ATTENTIONS, PROJECTIONS

POST = "post_attention_layernorm", "post_feedforward_layernorm"
# The norms before the attention, before the MLP, after the attention and after the MLP.
USUAL = "input_layernorm", "post_attention_layernorm", None, None
SHARED = "input_layernorm", "input_layernorm", None, None
NORMS = {
    "apertus": ("attention_layernorm", "feedforward_layernorm", None, None),
    "glm4": ("input_layernorm", "post_attention_layernorm", "post_self_attn_layernorm", "post_mlp_layernorm"),
    "gptj": ("ln_1", "ln_1", None, None),
    "opt": ("self_attn_layer_norm", "final_layer_norm", None, None),
    **dict.fromkeys(["gpt2", "gpt_neo"], ("ln_1", "ln_2", None, None)),
    **dict.fromkeys(["gemma2", "gemma3_text"], ("input_layernorm", "pre_feedforward_layernorm", *POST)),
    **dict.fromkeys(["exaone4", "olmo2", "olmo3"], (None, None, *POST)),
    **dict.fromkeys(["cohere", "cohere2", "falcon", "phi", "stablelm"], SHARED),
}
PARALLEL = {"cohere", "cohere2", "falcon", "gpt_neox", "gptj", "phi", "stablelm"}  # as the tiny models are set up
FUSED = "c_attn", "qkv_proj", "query_key_value"


def first(output):
    return output[0] if isinstance(output, tuple) else output


class Graph:
    def __init__(self, hooked):
        self.hooked, self.config = hooked, hooked.model.config.get_text_config()
        self.heads, self.is_parallel = self.config.num_attention_heads, self.config.model_type in PARALLEL
        self.norms = NORMS.get(self.config.model_type, USUAL)
        if hasattr(hooked.blocks[0], "ln_attn"):
            self.norms = "ln_attn", "ln_mlp", None, None
        self.edges = []
        senders = ["input"]
        for layer in range(len(hooked.blocks)):
            heads = [f"a{layer}.h{head}" for head in range(self.heads)]
            self.edges += [f"{sender}->{head}<{part}>" for sender in senders for head in heads for part in "qkv"]
            self.edges += [f"{sender}->m{layer}" for sender in senders + heads * (not self.is_parallel)]
            senders += [*heads, f"m{layer}"]
        self.edges += [f"{sender}->logits" for sender in senders]

    def run(self, tokens, carried=lambda sender, receiver, value: value, start=None):
        """Log-probabilities, each sender's value, and each receiver's input.

        `carried` gives what an edge carries. `start` replaces the input's value.
        """
        values, inputs = {}, {}

        def receive(name, senders):
            inputs[name] = sum(carried(sender, name, values[sender]) for sender in senders) + 0
            return inputs[name]

        def replace_block(layer, block, args, kwargs, output):
            if layer == 0:
                values["input"] = entering[0] if start is None else start
            self.block(layer, block, values, receive, attention_arguments[layer])
            stream = receive("logits", list(values)) if layer == len(self.hooked.blocks) - 1 else first(output)
            return (stream, *output[1:]) if isinstance(output, tuple) else stream

        def note(layer, attention, args, kwargs):
            attention_arguments.setdefault(layer, (args, kwargs))

        entering, attention_arguments = [], {}
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(
                self.hooked.blocks[0].register_forward_pre_hook(lambda _, args: entering.append(args[0].clone()))
            )
            for layer, block in enumerate(self.hooked.blocks):
                hooks.enter_context(
                    self.attention(block).register_forward_pre_hook(partial(note, layer), with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(partial(replace_block, layer), with_kwargs=True))
            ids = torch.tensor([tokens])
            logits = self.hooked.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return logits[0].double().log_softmax(-1), values, inputs

    def attention(self, block):
        return next(getattr(block, name) for name in ATTENTIONS if hasattr(block, name))

    def block(self, layer, block, values, receive, arguments):
        before_attention, before_mlp, after_attention, after_mlp = (
            getattr(block, name) if name else torch.nn.Identity() for name in self.norms
        )
        multiplier, earlier = getattr(self.config, "residual_multiplier", 1), list(values)
        outputs = []
        for head in range(self.heads):
            normed = [before_attention(receive(f"a{layer}.h{head}<{part}>", earlier)) for part in "qkv"]
            outputs.append(self.head(self.attention(block), head, normed, arguments))
        total = sum(outputs)
        gain = 1
        if self.norms[2]:  # an RMS norm
            weight = after_attention.weight + self.config.model_type.startswith("gemma")
            gain = weight * torch.rsqrt(total.square().mean(-1, keepdim=True) + self.config.rms_norm_eps)
        values.update({f"a{layer}.h{head}": multiplier * gain * output for head, output in enumerate(outputs)})

        normed = before_mlp(receive(f"m{layer}", earlier if self.is_parallel else list(values)))
        if self.config.model_type == "opt":
            output = block.fc2(block.activation_fn(block.fc1(normed)))
        else:
            mlp = next(
                getattr(block, name) for name in ("mlp", "feed_forward", "block_sparse_moe") if hasattr(block, name)
            )
            output = first(mlp(normed)).view(normed.shape)
        values[f"m{layer}"] = multiplier * after_mlp(output)

    def head(self, attention, head, normed, arguments):
        """One head's part of the attention's output, with its share of any bias. All heads get this one's inputs."""
        modules = {name.split(".")[-1]: module for name, module in attention.named_modules()}
        mixer = next(modules[name] for name in PROJECTIONS if name in modules)
        fused = next((modules[name] for name in FUSED if name in modules), None)
        with contextlib.ExitStack() as hooks:
            if fused:
                parts = torch.stack([fused(each) for each in normed])
                spliced = (parts * self.which(attention, parts.shape[-1])[:, None, None]).sum(0)
                hooks.enter_context(fused.register_forward_hook(lambda *_: spliced.clone()))
            else:
                for part, each in zip("qkv", normed, strict=True):
                    hooks.enter_context(modules[f"{part}_proj"].register_forward_pre_hook(lambda *_, x=each: (x,)))
            only = torch.eye(self.heads)[head].repeat_interleave(
                mixer.weight.numel() // normed[0].shape[-1] // self.heads
            )
            hooks.enter_context(mixer.register_forward_pre_hook(lambda _, args: args[0] * only))
            output = first(attention(*arguments[0], **arguments[1]))
        return output if mixer.bias is None else output - mixer.bias * (1 - 1 / self.heads)

    def which(self, attention, size):
        """For q, k and v, the units of a fused projection that are theirs."""
        width = getattr(attention, "head_dim", None) or attention.head_size
        shared = (size // width - self.heads) // 2
        if self.config.model_type in ("gpt_neox", "falcon"):
            order = ([0] * (self.heads // shared) + [1, 2]) * shared
        else:
            order = [0] * self.heads + [1] * shared + [2] * shared
        return torch.tensor(order).repeat_interleave(width) == torch.arange(3)[:, None]

    def margin(self, logp, answers):
        """Of the first of two one-token answers."""
        return logp[-1, answers[0]] - logp[-1, answers[1]]

    def scores(self, recipient, donor, answers, steps):
        """Each edge's score on one prompt."""
        with torch.no_grad():
            own, other = self.run(recipient)[1], self.run(donor)[1]
        found = dict.fromkeys(self.edges, 0.0)
        for share in [1] if steps == 1 else [step / steps for step in range(steps)]:
            start = (other["input"] + share * (own["input"] - other["input"])).requires_grad_()
            logp, _, inputs = self.run(recipient, start=start)
            gradients = dict(
                zip(inputs, torch.autograd.grad(self.margin(logp, answers), [*inputs.values()]), strict=True)
            )
            for edge in self.edges:
                sender, receiver = edge.split("->")
                found[edge] += ((own[sender] - other[sender]) * gradients[receiver]).sum().item() / steps
        return found

    @torch.no_grad()
    def circuit(self, recipient, donor, inside):
        """Log-probabilities, when every edge that is not `inside` carries its value on the donor."""
        other = self.run(donor)[1]
        return self.run(recipient, lambda sender, to, value: value if f"{sender}->{to}" in inside else other[sender])[0]

    @torch.no_grad()
    def path(self, recipient, change, sender, receivers):
        """Log-probabilities, when these receivers also get the sender's `change`."""
        return self.run(
            recipient, lambda name, to, value: value + change if name == sender and to in receivers else value
        )[0]
