"""Ask a forward to edit or to read attention patterns, and to read states through the output head."""

from __future__ import annotations

from collections.abc import Callable

from ..job.edits import Edit, Knockout, Shuffled, Swap
from ..job.prompts import Span
from ..job.queries import Query
from ..job.reads import Attention, Direct, Lens, Pattern
from ..job.sites import EVERY_HEAD, Site
from .plan import Answer, Output, Step
from .wire import Attribution, PatternTap, Slot

# For a token, by its index in a prompt: its forward, its node there, and the attention's column for each up to it.
Attending = Callable[[int], tuple[Step, int, list[int]]]
_ALL = 10**6  # heads, as the end of a slice


def _tap(step: Step, layer: int, *components: str) -> PatternTap:
    """What a forward does with a block's patterns. The kernel does that as it passes these components."""
    for component in components:
        step.tap(Site(layer, (), component))
    return step.forward["patterns"].setdefault(layer, PatternTap(knockouts=[], swaps=[], keep=[], sums=[], send=[]))


def _heads(site: Site) -> tuple[int, int]:
    return (0, _ALL) if site.head == EVERY_HEAD else (site.head, site.head + 1)


def keep(site: Site, attending: Attending, index: int) -> Slot:
    """Have the kernel keep one token's patterns in a block, for a swap."""
    step, node, columns = attending(index)
    if step.is_new(site, node):
        _tap(step, site.layer, "attention")["keep"].append((node, columns))
    return step.number, node


def write(edit: Edit, attending: Attending, keep_donor: Callable[[Site, Span], list[Slot]]) -> None:
    """Make an edit of a pattern."""
    site = edit.site
    for row, index in enumerate(site.at):
        step, node, columns = attending(index)
        match edit.change:
            case Knockout(keys):
                blocked = [columns[key] for key in keys if key <= index]
                _tap(step, site.layer, "pattern")["knockouts"].append((node, _heads(site), blocked))
            case Swap(donor) | Shuffled(donor):
                if isinstance(edit.change, Shuffled):
                    columns = [columns[key] for key in edit.change.order(index)]
                [slot] = keep_donor(site, Span(donor.prompt, (donor.at[row],)))
                _tap(step, site.layer, "v", "head")["swaps"].append((node, _heads(site), columns, slot))
            case _:
                raise ValueError("a pattern can only be swapped or knocked out")


def add_reads(query: Query, answer: Answer, attending: Attending) -> None:
    """Ask for an unpatched query's attention, patterns, lenses and direct attributions."""
    for read in query.reads:
        match read:
            case Attention(site, keys):
                answer.readings.append([_sum(site, keys, *attending(index)) for index in site.at])
            case Pattern(site):
                answer.readings.append([_weights(site, *attending(index)) for index in site.at])
            case Lens(site, token, rival):
                lenses = [_lens(site, token, rival, *attending(index)[:2]) for index in site.at]
                answer.readings.append([(*output, slice(1)) for output in lenses])
                answer.lens_tokens.append((*lenses[-1], slice(1, None)))
            case Direct():
                step, node, _ = attending(query.prompt.last)
                answer.readings.append(_direct(read, step, node))


def _sum(site: Site, keys: tuple[int, ...], step: Step, node: int, columns: list[int]) -> Output:
    sums = _tap(step, site.layer, "attention")["sums"]
    sums.append((node, _heads(site), [columns[key] for key in keys if key < len(columns)]))
    return step.number, "attention", site.layer, len(sums) - 1


def _weights(site: Site, step: Step, node: int, columns: list[int]) -> Output:
    send = _tap(step, site.layer, "attention")["send"]
    send.append((node, site.head, columns))
    return step.number, "patterns", site.layer, len(send) - 1


def _lens(site: Site, token: int, rival: int | None, step: Step, node: int) -> Output:
    step.keep(site, node)
    step.forward["lenses"].append((site.layer, node, token, rival))
    return step.number, "lenses", len(step.forward["lenses"]) - 1


def _direct(read: Direct, step: Step, node: int) -> list[Output]:
    needs = {"head": ("head", "attention"), "embedding": ("attention", "mlp", "residual")}
    step.keep(read.final, node)
    for site in read.senders:
        for component in needs.get(site.component, (site.component,)):
            step.keep(Site(site.layer, (), component), node)
    senders = [(*site.point, _heads(site)) for site in read.senders]
    step.forward["attributions"].append(Attribution(node=node, tokens=(read.token, read.rival), senders=senders))
    return [(step.number, "direct", len(step.forward["attributions"]) - 1, row) for row in range(len(senders) + 1)]
