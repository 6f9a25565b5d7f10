"""Spans, edits, subspaces and outcomes in plain PyTorch hooks, as they are defined. Uses nothing from the product."""

import contextlib
import re
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from support.reference import hook, normal

OTHER = {"base": "source", "source": "base"}
# Each pair's prompts have as many tokens as each other in the tiny models' tokenizer, and the pairs differ in length.
SUBJECTS = [
    ("old guard", "old baker"),
    ("bus pilot", "bus boxer"),
    ("tall poet", "tall dean"),
    ("wet owner", "wet pupil"),
]


@dataclass(frozen=True)
class Site:
    region: str  # with any .first or .all, or a token from the end
    layer: int
    component: str = "residual"
    head: int = 0

    def __str__(self):
        if self.component == "embedding":
            return f"{self.region}@embedding"
        head = f".{self.head}" if self.component in ("head", "q", "k", "v") else ""
        module = "" if self.component in ("residual", "head") else f".{self.component}"
        return f"{self.region}@{self.layer}{head}{module}"


@dataclass
class Experiment:
    """One intervention on a table's rows, which are the right way round. `sites` are in forward order."""

    hooked: object
    sites: list
    edit: str = "swap"
    kept: dict = field(default_factory=dict)

    def encode(self, text):
        plain = re.sub(r"\{\w+:|\}", "", text)
        return [self.hooked.tokenizer.bos_token_id, *self.hooked.tokenizer.encode(plain, add_special_tokens=False)]

    def positions(self, text, region):
        length = len(self.encode(text))
        if region.startswith("-"):
            return [length + int(region)]
        name, _, extent = region.partition(".")
        first, stop = {"end": (length - 1, length), "prompt": (1, length)}.get(name, (None, None))
        if first is None:
            opening = text.index(f"{{{name}:")
            first, stop = len(self.encode(text[:opening].rstrip())), len(self.encode(text[: text.index("}", opening)]))
            first += not self.hooked.tokenizer.decode(self.encode(text)[first]).strip()  # a space by itself is outside
        return {"": [stop - 1], "first": [first], "all": list(range(first, stop))}[extent]

    def run(self, text, tokens, visit):
        """Log-probabilities. `visit(number, states)` may give new states for the site of that number."""

        def at_site(number, states):
            at = self.positions(text, self.sites[number].region)
            new = visit(number, states[at].clone())
            if new is not None:
                states[at] = new

        with contextlib.ExitStack() as hooks:
            for number, site in enumerate(self.sites):
                place = SimpleNamespace(layer=site.layer, component=site.component, head=site.head)
                hooks.enter_context(hook(self.hooked, place, lambda states, n=number: at_site(n, states)))
            return self.hooked.forward(tokens)[0]

    def states(self, text):
        if text not in self.kept:
            self.kept[text] = {}
            self.run(text, self.encode(text), self.kept[text].__setitem__)
        return self.kept[text]

    def logp(self, text, answers, visit):
        """Of any of these answers, which bars separate."""
        totals, start = [], len(self.encode(text))
        for answer in answers.split("|"):
            tokens = self.encode(f"{text} {answer}")
            logp = self.run(text, tokens, visit)
            totals.append(sum(logp[index - 1, tokens[index]] for index in range(start, len(tokens))))
        return torch.stack(totals).logsumexp(0).item()

    def value(self, row, recipient, visit=lambda number, states: None):
        """What rises toward the donor."""
        text = row[recipient]
        if "answer" in row:
            return self.logp(text, row["answer"], visit) * (1 if recipient == "base" else -1)
        answers = {side: row.get(f"{side}_answer") or row[f"{side}_answers"] for side in OTHER}
        return self.logp(text, answers[OTHER[recipient]], visit) - self.logp(text, answers[recipient], visit)

    def mean(self, rows, number, length):
        """Token by token over the spans that are as long, or else over all tokens."""
        spans = [self.states(row[side])[number] for row in rows for side in OTHER if side in row]
        as_long = [span for span in spans if len(span) == length]
        return torch.stack(as_long).mean(0) if as_long else torch.cat(spans).mean(0)

    def difference(self, rows, number):
        gaps = [self.states(row["source"])[number].mean(0) - self.states(row["base"])[number].mean(0) for row in rows]
        return torch.stack(gaps).mean(0)

    def effect(self, row, direction, kind="cross", fitting=(), dose=1, bases=None):
        """One patch's effect. `fitting` has the rows that means are taken over, and `bases` a basis for each site."""
        donor, recipient = direction.split("_to_")
        for each in (row, *fitting):  # before any hook is set
            for side in filter(each.__contains__, OTHER):
                self.states(each[side])

        def edited(number, own):
            match self.edit:
                case "swap":
                    return self.states(row[donor])[number]
                case "zero":
                    return 0 * own
                case "mean":
                    return self.mean(fitting, number, len(own)).expand_as(own)
            return own + dose * self.difference(fitting, number) * (1 if recipient == "base" else -1)

        def visit(number, own):
            seed = f"pairs:{row['family']}:{direction}" + (f":{self.sites[number]}" if number else "")
            step = edited(number, own) - own
            if bases and kind != "whole":
                columns = torch.linalg.qr(normal(seed, bases[number].shape)).Q if kind == "random" else bases[number]
                step = step @ columns @ columns.T
            if kind == "placebo" or (kind == "random" and not bases):
                drawn = normal(seed, own.shape[1])
                step = step.norm(dim=1, keepdim=True) * drawn / drawn.norm()
            return own + step

        return self.value(row, recipient, visit) - self.value(row, recipient)
