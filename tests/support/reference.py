"""The protocols in plain PyTorch hooks, one unpadded forward at a time. Uses nothing from the product."""

import contextlib
import functools
import hashlib
import re
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from scipy import stats

SENTENCES = {
    "active": "While the {actor} {verb}, the {first}| {event} the {second}.",
    "passive": "While the {actor} {verb}, the {first}| was {event} by the {second}.",
    "object_relative": "While the {actor} {verb}, the {first}| whom the {second} {event} smiled.",
    "passive_relative": "While the {actor} {verb}, the {first}| by whom the {second} was {event} smiled.",
}
QUESTIONS = {"agent": "Who {event} someone?", "patient": "Who was {event}?"}


class Hooked:
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
        body = getattr(self.model, "model", self.model.base_model)
        body = getattr(body, "language_model", getattr(body, "decoder", body))
        self.blocks = body.h if hasattr(body, "h") else body.layers

    def forward(self, tokens, positions=None, layer=0, at=0, state=None, before=False):
        """Log-probabilities, and the output (or the input) of one block at some indices, perhaps replaced."""
        seen = []

        def swap(hidden):
            seen.append(hidden[0, at].clone())
            if state is not None:
                hidden[0, at] = state

        block = self.blocks[layer]
        if before:
            hook = block.register_forward_pre_hook(lambda _, inputs: swap(inputs[0]))
        else:
            hook = block.register_forward_hook(lambda _, __, out: swap(out[0] if isinstance(out, tuple) else out))
        with hook:
            ids, places = torch.tensor([tokens]), torch.tensor([positions or range(len(tokens))])
            logits = self.model(input_ids=ids, position_ids=places, attention_mask=torch.ones_like(ids)).logits
        return logits[0].double().log_softmax(-1), seen[0]


def control(unpatched, donor, direction):
    return unpatched + (donor - unpatched).norm() * direction / direction.norm()


ATTENTIONS, PROJECTIONS = (
    ("self_attn", "attn", "attention", "self_attention"),
    ("o_proj", "c_proj", "dense", "out_proj"),
)


def hook(hooked, site, visit):
    """Call `visit` with a site's states, as (token, unit), which it may change in place."""

    def after(_module, _inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        visit(hidden[0] if hidden.ndim == 3 else hidden)

    block = hooked.blocks[site.layer]
    if site.component == "embedding":
        return hooked.model.get_input_embeddings().register_forward_hook(after)
    if site.component == "residual":
        return block.register_forward_hook(after)
    attention = next(getattr(block, name) for name in ATTENTIONS if hasattr(block, name))
    if site.component in ("q", "k", "v"):
        return hook_projection(hooked, attention, site, visit)
    if site.component == "head":
        projection = next(part for name, part in attention.named_modules() if name.split(".")[-1] in PROJECTIONS)

        def before(_module, inputs):
            merged = inputs[0].clone()
            visit(
                merged[0].unflatten(-1, (hooked.model.config.get_text_config().num_attention_heads, -1))[:, site.head]
            )
            return (merged,)

        return projection.register_forward_pre_hook(before)

    mlp = next(
        getattr(block, name) for name in ("mlp", "fc2", "feed_forward", "block_sparse_moe") if hasattr(block, name)
    )
    return {"attention": attention, "mlp": mlp}[site.component].register_forward_hook(after)


def hook_projection(hooked, attention, site, visit):
    """As `hook`, for a head's query, key or value. Each fused layout is cut as its own model's code cuts it."""
    config, which = hooked.model.config.get_text_config(), "qkv".index(site.component)
    attention = getattr(attention, "attention", attention)  # GPT-Neo's
    width, heads = getattr(attention, "head_dim", None) or attention.head_size, config.num_attention_heads
    name = next(n for n in (f"{site.component}_proj", "c_attn", "qkv_proj", "query_key_value") if hasattr(attention, n))

    def after(_module, _inputs, output):
        by_head = output[0].unflatten(-1, (-1, width))
        if name == "c_attn":
            by_head = by_head[:, which * heads : (which + 1) * heads]
        elif name == "qkv_proj":
            by_head = by_head[:, [0, heads, heads + config.num_key_value_heads][which] :]
        elif config.model_type == "gpt_neox":
            by_head = by_head[:, which::3]
        elif config.model_type == "falcon":  # each group's queries, then its key and its value
            groups = torch.arange(by_head.shape[1]).view(attention.num_kv_heads, -1)
            order = [groups[:, :-2], groups[:, -2], groups[:, -1]][which].flatten().tolist()
            return visit(by_head[:, order[site.head]])
        return visit(by_head[:, site.head])

    return getattr(attention, name).register_forward_hook(lambda *arguments: (after(*arguments), None)[1])


def answer(hooked, query, number=float, changes=None):
    """What an engine's query should give. It is read as plain data. `number` takes each candidate's score.

    `changes` has further kinds of change, by their class's name: each a function of the change and the states.
    """
    prompt, norms = query.prompt, {}

    def state(site, prompt, at):
        seen = []
        with hook(hooked, site, lambda states: seen.append(states[list(at)])):
            hooked.forward(prompt.tokens, prompt.positions)
        return seen[0]

    def formula(site, change):
        """A function from the recipient's states to the new ones. Other prompts run now, before any hook is set."""
        match type(change).__name__:
            case "Swap":
                donor = state(site, change.donor.prompt, change.donor.at)
                return lambda recipient: donor
            case "Toward":
                other = state(site, change.other.prompt, change.other.at)
                return lambda recipient: other - recipient
            case "RandomDirection":
                return lambda recipient: draw(change.seed, recipient.shape[1]).expand_as(recipient)
            case "Zero":
                return torch.zeros_like
            case "Replace":
                return lambda recipient: torch.tensor(change.state.values).expand_as(recipient)
            case "Steer":
                return lambda recipient: recipient + change.dose * torch.tensor(change.direction.values)
            case "Confined":
                whole, columns = formula(site, change.change), torch.tensor(change.basis.columns)
                return lambda recipient: recipient + (whole(recipient) - recipient) @ columns @ columns.T
            case "NormMatched":
                matched, direction = formula(site, change.change), formula(site, change.direction)
                return lambda recipient: torch.stack(
                    [control(*token) for token in zip(recipient, matched(recipient), direction(recipient), strict=True)]
                )
        return functools.partial(changes[type(change).__name__], change)

    def writer(index, edit):
        site, new_states = edit.site, formula(edit.site, edit.change)

        def write(states):
            recipient = states[list(site.at)]
            new = new_states(recipient)
            if edit.within is not None:
                columns = torch.as_tensor(edit.within.columns)
                new = recipient + (new - recipient) @ columns @ columns.T
            states[list(site.at)] = new
            norms[index] = (new - recipient).norm().item()

        return site, write

    def run(more=(), writers=()):
        positions = [*prompt.positions, *range(prompt.positions[-1] + 1, prompt.positions[-1] + 1 + len(more))]
        with contextlib.ExitStack() as hooks:
            for site, write in writers:
                hooks.enter_context(hook(hooked, site, write))
            return hooked.forward([*prompt.tokens, *more], positions)[0]

    writers, last = [writer(*each) for each in enumerate(query.edits)], len(prompt.tokens) - 1
    after, logp, states = run((), writers), {}, {}

    def total(tokens):
        return run(tokens, writers)[range(last, last + len(tokens)), tokens].sum()

    for read in query.reads:
        if hasattr(read, "tokens"):
            logp[read.name] = number(total(read.tokens))
        elif hasattr(read, "members"):
            logp[read.name] = number(sum(total(tokens).exp() for tokens in read.members).log())
        elif hasattr(read, "rival"):
            logp[read.name] = (after[last, read.token] - after[last, read.rival]).item()
        elif hasattr(read, "token"):
            logp[read.name] = after[read.index, read.token].item()
        elif hasattr(read, "site"):
            states[read.site] = state(read.site, prompt, read.site.at).numpy()
        else:
            before = run()[last]
            logp |= {"top": after[last].max().item(), "kl": (before.exp() * (before - after[last])).sum().item()}
    return {"logp": logp, "norms": [norms[index] for index in sorted(norms)], "states": states}


def draw(seed, width):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=width).astype(np.float32))


def normal(text, width):
    return draw(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big"), width)


def v4_cell(
    hooked, family, template, reversal, layer=None, candidate=" {}.", seed="v4", keep_positions=True, along=None
):
    """(condition, or direction and kind) -> the two candidates' log p, and then the was/comma contrast.

    The template is a whole prompt, with | after the site. The gap removes the last comma before it. With a unit
    vector `along`, patches stay on it, and the unpatched `states` are given too.
    """
    encode = hooked.tokenizer.encode
    layer = round(17 / 25 * (len(hooked.blocks) - 1)) if layer is None else layer
    names = [family["participant_a"], family["participant_b"]][:: -1 if reversal else 1]
    was, comma = encode(" was")[-1], encode(",")[-1]

    def run(condition, actor="actor", state=None):
        words = family | {"first": names[0], "second": names[1], "actor": family[actor]}
        head, tail = template.format(**words).split("|")
        site, start = len(encode(head)) - 1, len(encode(head + tail))
        gap = len(encode(head[: head.rindex(",")]))
        scores = []
        for name in names:
            tokens = encode(head + tail + candidate.format(name))
            kept = [i for i in range(len(tokens)) if condition == "clean" or i != gap]
            positions = kept if keep_positions else None
            logp, unpatched = hooked.forward([tokens[i] for i in kept], positions, layer, kept.index(site), state)
            scores.append(sum(logp[kept.index(i) - 1, tokens[i]].item() for i in range(start, len(tokens))))
        return [*scores, (logp[kept.index(site), was] - logp[kept.index(site), comma]).item()], unpatched

    found, states = {}, {}
    for condition in ("clean", "gap"):
        found[condition], states[condition] = run(condition)
    for donor, recipient in (("clean", "gap"), ("gap", "clean")):
        direction, unpatched = f"{donor}_to_{recipient}", states[recipient]
        random = normal(f"{seed}:{family['event']}:{reversal}:{direction}", len(unpatched))
        patches = {
            "cross": states[donor],
            "identity": unpatched,
            "lexical": control(unpatched, states[donor], run(recipient, "lexical_actor")[1] - unpatched),
            "random": control(unpatched, states[donor], random),
        }
        if along is not None:
            axes = dict.fromkeys(patches, along) | {"random": random / random.norm()}
            patches["random"] = states[donor]
            patches = {kind: unpatched + axes[kind] * ((new - unpatched) @ axes[kind]) for kind, new in patches.items()}
        found |= {(direction, kind): run(recipient, state=state)[0] for kind, state in patches.items()}
    return found | ({} if along is None else {"states": states})


def v4_template(demonstrations, construction, question):
    return f"{demonstrations}\n\nSentence: {SENTENCES[construction]}\nQuestion: {QUESTIONS[question]}\nAnswer: the"


def distance(cell, expected):
    """The largest difference between one cell of a patching result and `v4_cell`'s."""
    errors = []
    for key, values in expected.items():
        stage, labels = ("baseline", ["condition"]) if isinstance(key, str) else ("patched", ["direction", "kind"])
        selected = cell.sel(dict(zip(labels, np.atleast_1d(key), strict=True)))
        errors += [*(selected[f"{stage}_logp"].sel(candidate=["first", "second"]).values - values[:2])]
        if f"{stage}_ancillary" in selected:
            errors.append(selected[f"{stage}_ancillary"].item() - values[2])
    return np.abs(errors).max()


def pair_cell(hooked, row, sites, bases=None):
    """(condition, or direction and kind) -> log p of the base's answer and of the source's.

    Sites are (region, block, component, head), in the order in which a forward reaches them. With a
    basis for each, patches stay within it, and the unpatched `states` are given too.
    """

    def encode(text):
        plain = re.sub(r"\{\w+:|\}", "", text)
        return [hooked.tokenizer.bos_token_id, *hooked.tokenizer.encode(plain, add_special_tokens=False)]

    def run(condition, visit):
        text, scores = row[condition], []
        for name in ("base_answer", "source_answer"):
            tokens, start = encode(f"{text} {row[name]}"), len(encode(text))
            with contextlib.ExitStack() as hooks:
                for number, (region, layer, component, head) in enumerate(sites):
                    stop = len(text) if region == "end" else text.index("}", text.index(f"{{{region}:"))
                    at, site = (
                        len(encode(text[:stop])) - 1,
                        SimpleNamespace(layer=layer, component=component, head=head),
                    )
                    hooks.enter_context(hook(hooked, site, lambda states, n=number, at=at: visit(n, states[at])))
                logp = hooked.forward(tokens)[0]
            total = sum(logp[i - 1, tokens[i]] for i in range(start, len(tokens)))
            scores.append(total if total.requires_grad else total.item())
        return scores

    states = {"base": {}, "source": {}}
    found = {
        name: run(name, lambda n, state, kept=kept: kept.update({n: state.clone()})) for name, kept in states.items()
    }
    for donor, recipient in (("source", "base"), ("base", "source")):
        direction = f"{donor}_to_{recipient}"

        def write(kind, number, state, donor=donor, recipient=recipient, direction=direction):
            new = states[recipient if kind == "identity" else donor][number]
            seed = f"pairs:{row['family']}:{direction}" + f":{site_name(*sites[number])}" * (number > 0)
            if bases:
                unpatched, shape = state.clone(), bases[number].shape
                columns = torch.linalg.qr(normal(seed, shape)).Q if kind == "random" else bases[number]
                new = unpatched + columns @ (columns.T @ (new - unpatched))
            elif kind == "random":
                new = control(state, new, normal(seed, len(state)))
            state.copy_(new)

        for kind in ("cross", "identity", "random"):
            found[direction, kind] = run(recipient, functools.partial(write, kind))
    return found | ({"states": states} if bases else {})


def site_name(region, layer, component, head):
    return f"{region}@{layer}" + {"residual": "", "head": f".{head}"}.get(component, f".{component}")


def log_odds(cell, direction, kind="cross"):
    """From `pair_cell`."""
    change = np.subtract(cell[direction, kind], cell[direction.split("_to_")[1]])
    return change[1] - change[0] if direction == "source_to_base" else change[0] - change[1]


def pair_distance(result, hooked, rows, sites):
    """The largest difference between a result at these sites and `pair_cell`'s."""
    errors = []
    for number in result["pair"].values:
        selected, cell = result.sel(pair=number, candidate=["base", "source"]), pair_cell(hooked, rows[number], sites)
        for key, values in cell.items():
            if isinstance(key, str):
                errors += [*(selected["baseline_logp"].sel(condition=key).values - values)]
            else:
                errors += [
                    *(selected["patched_logp"].loc[key].values - values),
                    selected["log_odds"].loc[key].item() - log_odds(cell, *key),
                ]
    return np.abs(errors).max()


def studentised_interval(values):
    """The 95% interval of minimal pairs, resample by resample."""
    size, error = len(values), stats.sem(values)
    resamples = values[np.random.default_rng(0).integers(size, size=(10_000, size))]
    varies = np.ptp(resamples, axis=1) > 0
    statistics = np.zeros(len(resamples))
    statistics[varies] = (resamples[varies].mean(axis=1) - values.mean()) / stats.sem(resamples[varies], axis=1)
    low, high = values.mean() - np.quantile(statistics, [0.975, 0.025]) * error * np.sqrt(size / (size - 1))
    t_low, t_high = stats.t.interval(0.95, size - 1, values.mean(), error)
    return min(low, t_low), max(high, t_high)
