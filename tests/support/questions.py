"""Any edit, under any given edits, by any outcome, in plain PyTorch hooks. Uses nothing from the product."""

import contextlib
import hashlib
import re
from dataclasses import dataclass, field

import numpy as np
import torch

from support.mechanisms import OTHER, Experiment
from support.reference import hook


@dataclass
class Edit:
    sites: list  # of `mechanisms.Site`
    name: object = "swap"  # or a function
    dose: float = 1
    vector: object = None

    def keys(self):
        """As a Patch takes them."""
        keys = {"sites": [*map(str, self.sites)], "edit": self.name}
        if self.name in ("steer", "noise"):
            keys["dose"] = self.dose
        return keys | ({} if self.vector is None else {"vector": self.vector})


@dataclass
class Question:
    """`fitting` has the rows that means are taken over."""

    hooked: object
    fitting: list = ()
    given: list = ()
    bos: bool = True
    kept: dict = field(default_factory=dict)

    def encode(self, text):
        return Experiment(self.hooked, []).encode(text)[not self.bos :]

    def positions(self, text, region, length=None):
        if region == "everywhere":
            return list(range(self.bos, length or len(self.encode(text))))
        return [index - (not self.bos) for index in Experiment(self.hooked, []).positions(text, region)]

    def forward(self, text, more=(), edits=(), seen=None):
        """Log-probabilities. Each of `edits` is a site and a function of its states. `seen` gets some sites' states."""
        tokens = [*self.encode(text), *more]

        def write(site, function, states):
            at = self.positions(text, site.region, len(tokens))
            states[at] = function(states[at].clone())

        def keep(site, states):
            seen[site] = states[self.positions(text, site.region, len(tokens))].clone()

        with contextlib.ExitStack() as hooks:
            for site, function in edits:
                hooks.enter_context(hook(self.hooked, site, lambda states, s=site, f=function: write(s, f, states)))
            for site in seen or ():
                hooks.enter_context(hook(self.hooked, site, lambda states, s=site: keep(s, states)))
            return self.hooked.forward(tokens)[0]

    def state(self, text, site, more=(), edits=()):
        self.forward(text, more, edits, seen := {site: None})
        return seen[site]

    def fitted(self, site):
        """Each fitting row's states by condition."""
        if site not in self.kept:
            self.kept[site] = [{c: self.state(row[c], site) for c in OTHER if c in row} for row in self.fitting]
        return self.kept[site]

    def donors_edits(self, row, condition):
        return self.made([each for each in self.given if each.name in ("zero", "mean")], row, condition, ())

    def made(self, edits, row, condition, more):
        return [(site, self.function(edit, site, row, condition, more)) for edit in edits for site in edit.sites]

    def function(self, edit, site, row, condition, more):
        text, other = row[condition], OTHER[condition]
        sign = 1 if condition == "base" else -1
        has_donor = other in row and site.region != "everywhere"
        if edit.name == "swap" or callable(edit.name):
            donor = self.state(row[other], site, (), self.donors_edits(row, other)) if has_donor else None
            return lambda own: donor if edit.name == "swap" else edit.name(own, donor)
        if edit.name == "restore":
            unedited = self.state(text, site, more)
            return lambda own: unedited
        if edit.name == "zero":
            return torch.zeros_like
        if edit.vector is not None:
            return lambda own: own + sign * edit.dose * torch.tensor(edit.vector).float()
        spans = [states for by_condition in self.fitted(site) for states in by_condition.values()]
        if edit.name == "mean":
            as_long = [each for each in spans if len(each) == len(self.positions(text, site.region))]
            by_token = as_long and site.region.endswith(".all")
            return lambda own: (torch.stack(as_long) if by_token else torch.cat(spans)).mean(0).expand_as(own)
        if edit.name == "steer":
            gaps = [each["source"].mean(0) - each["base"].mean(0) for each in self.fitted(site)]
            return lambda own: own + sign * edit.dose * torch.stack(gaps).mean(0)
        at = self.positions(text, site.region, len(self.encode(text)) + len(more))
        spread = torch.cat(spans).double().std(correction=0).item()
        return lambda own: own + edit.dose * spread * noise(self.encode(text), site, at, own.shape[1])

    def distribution(self, row, condition, edits, more=()):
        """After the prompt, and after each further token."""
        made = self.made(edits, row, condition, more)
        return self.forward(row[condition], more, made)[len(self.encode(row[condition])) - 1 :]

    def answer(self, row, condition, edits, column):
        """An answer's log probability, and whether greedy decoding gives it. Bars part a set's members."""
        totals, is_greedy = [], False
        for member in row[column].split("|"):
            tokens = self.encode(f"{row[condition]} {member}")[len(self.encode(row[condition])) :]
            logp = self.distribution(row, condition, edits, tokens[:-1])
            totals.append(logp[range(len(tokens)), tokens].sum())
            is_greedy |= logp.argmax(-1).tolist() == tokens
        return torch.stack(totals).logsumexp(0).item(), is_greedy

    def value(self, outcome, row, recipient, edits, condition=None):
        """Of a pass over the recipient's prompt, or else over another."""
        condition, donor = condition or recipient, OTHER[recipient]
        if outcome in ("kl", "kl_to_donor") or callable(outcome):
            logp = self.distribution(row, condition, edits)[0]
            if callable(outcome):
                return float(outcome(logp, row | {"recipient": recipient}))
            if outcome == "kl":
                other = self.forward(row[recipient])[-1]
            else:
                other = self.forward(row[donor], (), self.donors_edits(row, donor))[-1]
            return (other.exp() @ (other - logp)).item() * (1 if outcome == "kl" else -1)

        def score(name):
            [column] = [each for each in row if re.fullmatch(f"{name}s?", each)]
            logp, is_greedy = self.answer(row, condition, edits, column)
            return {"log_odds": logp, "probability": np.exp(logp), "top1": float(is_greedy)}[outcome]

        if "answer" in row:
            return score("answer") * (1 if recipient == "base" else -1)
        return score(f"{donor}_answer") - score(f"{recipient}_answer")

    def effect(self, outcome, row, recipient, edit):
        return self.value(outcome, row, recipient, [*self.given, edit]) - self.value(
            outcome, row, recipient, self.given
        )

    def generate(self, row, recipient, edits, count):
        tokens = []
        for _ in range(count):
            tokens.append(self.distribution(row, recipient, edits, tokens)[-1].argmax().item())
        return tokens


def noise(tokens, site, at, width):
    """As docs/interventions.md defines it."""
    text = ":".join(map(str, ["pairs", "noise", site.layer, site.component, site.head, *tokens]))
    seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")
    return torch.tensor(np.array([np.random.default_rng([seed, index]).normal(size=width) for index in at])).float()
