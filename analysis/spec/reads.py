"""What can be read from a model with no edit. `patchstudy --help` reads this file, so it imports no library."""

from __future__ import annotations

from typing import ClassVar


class Quantity(str):
    """A read is its name, as users type it, which its variable also has. Its class holds its units and its wording.

    `study/pairs/reading.py` asks the model for each.
    """

    units: ClassVar[str]
    noun: ClassVar[str]
    meaning: ClassVar[str]  # for a methods section, and for its variable
    components: ClassVar[tuple[str, ...]]  # that it can be read at. A map takes the first by default.
    sites: ClassVar[str]  # those, in words
    is_a_margin: ClassVar[bool] = True  # of the answers' first tokens. Otherwise it cannot be negative.


class Attention(Quantity):
    units = "attention weight"
    noun = "attention"
    meaning = "the attention weight on the keys, summed over those, and averaged over the sites' heads and tokens"
    components = ("head", "pattern")
    sites = "heads, such as end@9.9, or at all of a block's, as end@9.pattern"
    is_a_margin = False


class Lens(Quantity):
    units = "nats"
    noun = "logit lens"
    meaning = (
        "the margin of the first token of the prompt's own answer, if the state went straight through the final norm "
        "and the head, averaged over the sites and their tokens"
    )
    components = ("residual",)
    sites = "blocks' outputs, such as end@9"


class Direct(Quantity):
    units = "nats"
    noun = "direct attribution"
    meaning = (
        "what the sites add to the margin of the first token of the prompt's own answer, under the pass's own final "
        "scale and before any soft cap"
    )
    components = ("head", "attention", "mlp", "embedding")
    sites = "heads, attentions, MLPs and the embedding, such as end@9.9"


ATTENTION, LENS, DIRECT = Attention("attention"), Lens("lens"), Direct("direct")
READS: dict[str, Quantity] = {str(each): each for each in (ATTENTION, LENS, DIRECT)}
