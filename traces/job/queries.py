"""What an engine is asked. Both engines run the same description."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .edits import Edit, Rewire
from .graph import Edges
from .prompts import Prompt, Span
from .reads import AnyOf, Attention, Candidate, Capture, Distribution, Divergence, Lens, Pattern, Read
from .sites import Dictionary, Site


@dataclass(frozen=True, slots=True)
class Query:
    """One prompt, what to read from it, and the edits that are made together on the way."""

    prompt: Prompt
    reads: tuple[Read, ...] = ()
    edits: tuple[Edit, ...] = ()

    def __post_init__(self) -> None:
        if len(self.edits) > 1:
            sites = [edit.site for edit in self.edits]
            places = [(each.point, each.head, each.units, index) for each in sites for index in each.at]
            if len(set(places)) < len(places):
                raise ValueError("a query's edits must not overlap")
            if len({edit.to for edit in self.edits}) > 1:
                raise ValueError("a query's edits must have the same receivers")

    @property
    def candidates(self) -> list[Candidate]:
        """The continuations that are fed to the model after the prompt."""
        found = []
        for read in self.reads:
            if isinstance(read, Candidate):
                found.append(read)
            elif isinstance(read, AnyOf):
                found += read.longer
        return found

    @property
    def sites(self) -> list[Site]:
        """Those that it edits or is given edits at, and those whose states or patterns it reads."""
        read = [each.site for each in self.reads if isinstance(each, Capture | Attention | Pattern | Lens)]
        return [edit.site for edit in (*self.prompt.given, *self.edits)] + read

    @property
    def references(self) -> list[Prompt]:
        """The prompts whose next-token distributions it is compared with."""
        return [read.reference for read in self.reads if isinstance(read, Divergence)]

    def later_edits(self) -> list[tuple[Prompt, Edit]]:
        """Its `onward` edits at each later token that is fed to the model, each with a prompt that has that token."""
        if not any(edit.onward for edit in self.edits):
            return []
        wholes = [self.prompt, *(self.prompt.followed_by(candidate.tokens[:-1]) for candidate in self.candidates)]
        by_token: dict[object, tuple[Prompt, Edit]] = {}  # continuations may begin alike
        for whole in wholes:
            for edit in self.edits:
                for part in edit.later(whole):
                    by_token.setdefault((part.site, whole.tokens[: part.site.at[0] + 1]), (whole, part))
        return list(by_token.values())

    @property
    def sources(self) -> list[Span]:
        """Every span whose unpatched states its edits need."""
        edits = [*self.edits, *(edit for _, edit in self.later_edits())]
        return [span for edit in edits for span in edit.sources]

    @property
    def prompts(self) -> list[Prompt]:
        """Its own prompt, those that any edits take states from, and its references."""
        of_given = [span for edit in self.prompt.given for span in edit.sources]
        return [self.prompt, *(span.prompt for span in (*self.sources, *of_given)), *self.references]

    @property
    def first_edited(self) -> int:
        """The index of the first token that it edits, or of an earlier one that a given edit mixes with that."""
        first = min(edit.site.at[0] for edit in self.edits)
        for edit in sorted(self.prompt.given, key=lambda edit: edit.site.at, reverse=True):
            if edit.site.at[0] < first <= edit.site.at[-1] and not edit.change.is_by_token:
                first = edit.site.at[0]
        return first

    @property
    def is_identity(self) -> bool:
        """Whether it has edits, all of which write back the state that is there."""
        unchanged = (edit.change.is_identity(Span(self.prompt, edit.site.at)) for edit in self.edits)
        return bool(self.edits) and all(unchanged)

    @property
    def must_round_alike(self) -> bool:
        """Whether its patched pass must round just as the unpatched one does, since their difference is tested."""
        return self.is_identity or (bool(self.edits) and Distribution() in self.reads)

    @property
    def can_move(self) -> bool:
        """Whether it has an edit that is meant to move its scores."""
        return any(edit.change.can_move(self.prompt) for edit in self.edits)

    @property
    def is_on_graph(self) -> bool:
        """Whether it runs a circuit or a path, and so needs each receiver to have an input of its own."""
        return any(edit.to or isinstance(edit.change, Rewire) for edit in self.edits)

    @property
    def unpatched(self) -> Query:
        return replace(self, edits=())


@dataclass(frozen=True, slots=True)
class Job:
    """Queries that are scored, and saved, together."""

    queries: tuple[Query, ...]
    stem: int = 0  # leading tokens that all prompts share and nothing reads: a tree computes them once
    patches_per_row: int = 1  # how many patches of one prompt a tree makes side by side in one forward
    # For a map's many sites. A patched pass then rounds unlike its baseline: see `Query.must_round_alike`.
    packed: bool = False

    @property
    def dictionaries(self) -> set[Dictionary]:
        return {site.dictionary for query in self.queries for site in query.sites if site.dictionary}


def rewired(prompt: Prompt, donor: Span, reads: tuple[Read, ...], outside: Edges) -> Query:
    """The query that runs a circuit. `donor` has every token from the first in which it differs from the prompt."""
    return Query(prompt, reads, (Edit(Site(0, donor.at, "embedding"), Rewire(donor, outside)),))
