"""The formats of a run folder, and the rules of each. A run keeps the rules that it was frozen with.

Only this file knows the formats by number. To change a rule, raise FORMAT_VERSION and give `Rules` a field.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields

FORMAT_VERSION = 4  # of a run folder
RESULT_FORMAT_VERSION = 1  # of a result file
SURPRISAL_FORMAT_VERSION = 2  # of surprisal.nc, which has lists where its first format had only grids


def _since(version: int) -> bool:
    """A rule that holds from this format on."""
    return field(metadata={"since": version})


@dataclass(frozen=True)
class Rules:
    """What differs between formats. Each is true of a new run, and false of one from before the rule."""

    has_text_rule: bool = _since(3)  # text and workbooks are read as docs/text.md says, not by format2.py
    parses_tables_strictly: bool = _since(3)  # stray quotes are refused, and a title or a cell may have several lines
    closes_reasoning: bool = _since(3)  # a chat prompt closes any reasoning block that its template opens
    hashes_outputs: bool = _since(3)  # so it is known whether a report or an export was edited
    joins_families: bool = _since(3)  # families that share a pair are one unit
    keeps_weights: bool = _since(3)  # a contrast of pairs has its weights as written, not scaled to sum to 1
    studentises_pairs: bool = _since(3)  # minimal pairs get studentised intervals, not percentile ones
    studentises_intervals: bool = _since(4)  # so do surprisal, and a variant of V4 with a name of its own
    refuses_foregone_tests: bool = _since(4)  # a test that cannot fail is refused, not merely warned of
    refuses_unclear_inputs: bool = _since(4)  # an answer with two readings, doubled words, part of an edge
    refuses_unconfirmable: bool = _since(4)  # a study that `confirm` would refuse as it stands is not frozen
    orients_pairs: bool = _since(4)  # a mean difference turns all pairs one way, or refuses them
    takes_means_by_token: bool = _since(4)  # a span is ablated to a mean at each token, not to one mean for them all
    shares_of_margin: bool = _since(4)  # an ablation's share is of the unpatched margin, not of the donor's effect

    @classmethod
    def of(cls, version: int) -> Rules:
        """The rules of the format with this number."""
        return cls(**{rule.name: version >= rule.metadata["since"] for rule in fields(cls)})


TODAY = Rules.of(FORMAT_VERSION)
