"""The options of the commands and their functions, each declared once.

A function takes one by naming it, as in `rank: option.Rank = None`, and its command then has `--rank`. An option that
takes a Sequence is a repeatable flag. Those that go together are a group, which a function `takes` in its `**options`.
Those that every stage has there are in `measure/options.py`.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union

from patchstudy.analysis.spec.edits import EDITS
from patchstudy.analysis.spec.outcomes import OUTCOMES
from patchstudy.analysis.spec.reads import READS

from ..measure.options import Option

if TYPE_CHECKING:
    from patchstudy.analysis import Run
    from patchstudy.analysis.spec.tests import Test

    from ..pairs.study import Study

Place = str | os.PathLike[str]
RunOrPlace = Union["Run", Place]

# Defaults. The last three repeat constants of `analysis`, which is too slow to import for `--help`.
COMPARISON = Path("comparison")
LATEST = Path("runs/latest")
ONE_COLUMN = 3.25
TWO_COLUMNS = 6.75

# Which run

NewRun = Annotated[RunOrPlace | None, Option("The run folder. By default, one under runs/.")]
GatedRun = Annotated[RunOrPlace | None, Option("The gate's run folder. By default, the latest gate's.")]
RunToCheck = Annotated[RunOrPlace | None, Option("Check this run's frozen study.")]
AnyRun = Annotated[RunOrPlace, Option("A run folder.", positional=True)]

# The models, the study and its materials

Ladder = Annotated[
    Any,
    Option(
        "A hub id[@revision], a folder or `rehearsal`. Repeat for a ladder.",
        command_line_type=list[str],
        makes_another_run=True,
    ),
]
Models = Annotated[Any, Option("A hub id[@revision] or a folder.", command_line_type=list[str], makes_another_run=True)]
StudyFile = Annotated[
    Union[Place, "Study", None],
    Option("A study file, its folder, `agreement`, `garden-path` or `ioi`.", only_once=True, makes_another_run=True),
]
Families = Annotated[Place | None, Option("A CSV file of families.", only_once=True, makes_another_run=True)]
Demonstrations = Annotated[
    Place | None, Option("The text placed before each item.", only_once=True, makes_another_run=True)
]
Pairs = Annotated[
    Any,  # from Python, also a DataFrame or a list of dicts
    Option(
        "A table of minimal pairs, a published one, or a folder of CausalGym's files.",
        command_line_type=Path,
        only_once=True,
        makes_another_run=True,
    ),
]
Construction = Annotated[
    str | Sequence[str] | None, Option("Keep only the pairs of this construction. Repeatable.", makes_another_run=True)
]
Chat = Annotated[
    bool | None,
    Option("Put each prompt inside the tokenizer's chat template.", opposite="--no-chat", makes_another_run=True),
]
Text = Annotated[
    Literal["exact", "words"] | None,
    Option("Read the text byte for byte, or as words. By default, as it is plainly meant.", makes_another_run=True),
]
Precision = Annotated[
    Literal["float32", "bfloat16"] | None,
    Option("For minimal pairs: the precision to load the model in. By default float32.", makes_another_run=True),
]

# What to patch

Sites = Annotated[
    Union[str, Sequence[str], "Test", None],
    Option(
        "For minimal pairs: REGION[.first|.all]@BLOCK[-BLOCK][.attention|.mlp|.pattern|.HEAD[.q|.k|.v|.pattern]], "
        "or @embedding, @BLOCK.neuron.N or @BLOCK.feature.N. Repeat to patch several together."
    ),
]
Regions = Annotated[str | Sequence[str] | None, Option("Repeatable. By default all; in V4, all after the gap.")]
Component = Annotated[
    Literal["residual", "attention", "mlp", "head", "q", "k", "v", "pattern"],
    Option("What to patch, or to read, in each block."),
]
Tokens = Annotated[bool, Option("For minimal pairs: map every token, counted from the end, in place of regions.")]
Blocks = Annotated[
    int | None,
    Option(
        "For minimal pairs: patch this many blocks together, from each one up, and all their patterns.",
        min=1,
        max=1000,
    ),
]
Screen = Annotated[
    int | None,
    Option("For minimal pairs: estimate every site from one gradient, and patch only this many, the largest.", min=1),
]
Edit = Annotated[
    Any,  # from Python, also a function
    Option(
        f"For minimal pairs: {', '.join(EDITS)}, or your own as mine.py:name. By default swap.", command_line_type=str
    ),
]
Dose = Annotated[
    float | Sequence[float] | None,
    Option("How much steer adds, by default 1, or noise, by default 3. Repeat for a curve."),
]
Vector = Annotated[
    Any,  # from Python, also an array
    Option("A .npy or .safetensors file with your own vector for --edit steer.", command_line_type=str, only_once=True),
]
Given = Annotated[
    Any,  # from Python, also a Patch, or a list of them
    Option(
        "An edit that holds in the patched pass and in its baseline, as zero:end@9.9. Repeatable.",
        command_line_type=list[str],
    ),
]
Outcome = Annotated[
    Any,  # from Python, also a function
    Option(
        f"For minimal pairs: {', '.join(OUTCOMES)}, or your own as mine.py:name. By default log_odds.",
        command_line_type=str,
        only_once=True,
    ),
]
Read = Annotated[
    Literal[*READS] | None,  # type: ignore[valid-type]
    Option("For minimal pairs: make no edit, and read the attention to --keys, the logit lens or direct attribution."),
]
Keys = Annotated[
    str | None, Option("The region that is attended to, or bos: for a knockout or a read.", only_once=True)
]
Control = Annotated[
    Literal["random", "others"] | None,
    Option("The control: a random change of the same size, as by default, or the same edit of other heads."),
]
Generate = Annotated[
    int | None, Option("Also keep so many tokens of the greedy continuation, to look at.", min=0, max=100)
]
Direction = Annotated[
    Literal["source_to_base", "base_to_source", "both"] | None,
    Option("For minimal pairs: make only this patch. A gate then tests only its recipients.", makes_another_run=True),
]
Controls = Annotated[bool, Option("Add the control patches.")]

# Paths and circuits

To = Annotated[
    str | Sequence[str] | None,
    Option("Let only this receiver get the change: logits, BLOCK.mlp, or BLOCK.HEAD.q, .k or .v. Repeatable."),
]
Circuit = Annotated[
    Any,  # from Python, also a list of units
    Option(
        "Test a circuit: so many of largest score, units as in 9.9,9.6, or a file in MIB's JSON.", command_line_type=str
    ),
]
Of = Annotated[
    Literal["edges", "heads", "neurons", "features"] | None,
    Option("What a circuit is made of. By default as in the study or the only search, or else edges."),
]
UnitRegion = Annotated[
    str | None, Option("The tokens at which a circuit's units count. By default prompt.all.", only_once=True)
]
Replacement = Annotated[
    Literal["swap", "mean", "zero"] | None, Option("What replaces the units outside a set. By default swap.")
]
Size = Annotated[int | None, Option("Take so many edges of largest score from a circuit's file.", min=1)]
Dictionary = Annotated[
    Any,
    Option("For features: a folder that SAELens saved, or its RELEASE:ID. Repeatable.", command_line_type=list[str]),
]
Margin = Annotated[
    Literal["log_odds", "probability", "kl"] | None,
    Option("The margin that edges or units are scored by. By default log_odds."),
]
Steps = Annotated[
    int | None, Option("Steps of EAP-IG for a circuit's scores, by default 5. With 1 it is EAP.", min=1, max=100)
]

# Subspaces

Subspace = Annotated[
    Any,  # from Python, also an array
    Option(
        "Patch only a subspace: `mean` or `das` fits one, and a .npy or .safetensors file gives yours. Or `none`.",
        command_line_type=str,
    ),
]
Rank = Annotated[int | None, Option("Of a DAS subspace. By default 1.")]
FitOn = Annotated[str | None, Option("Fit the subspace on this construction alone, and score all.")]
Seed = Annotated[int | None, Option("Of DAS's first subspace and its order of pairs. By default 0.")]
FitOnly = Annotated[bool, Option("Stop once each subspace, mean and circuit is saved and hashed.")]

# panel and compare

PanelRun = Annotated[Place | None, Option("The runs become RUN-1, RUN-2 and so on. By default, under runs/.")]
AlsoMap = Annotated[bool, Option("Also map each model's blocks.")]
RegisterOnly = Annotated[bool, Option("Stop before any inference.")]
RunsToCompare = Annotated[Sequence[RunOrPlace], Option("Run folders of one study.", positional=True)]
ComparisonFolder = Annotated[Place, Option("The folder for the comparison.")]

# address

Facts = Annotated[
    Place | None, Option("A CSV file of entities and their answers.", only_once=True, makes_another_run=True)
]
Wordings = Annotated[
    Place | None, Option("A text file with one wording on each line.", only_once=True, makes_another_run=True)
]
Continent = Annotated[bool | None, Option("Add a third relation.")]
EntitySplice = Annotated[bool | None, Option("Also splice the entity's tokens.")]

# surprisal

Items = Annotated[Place | None, Option("Plain text, a table, JSON lines or a SyntaxGym suite.", only_once=True)]
LeadingSpace = Annotated[bool | None, Option("Put a space before each sentence.")]
Bos = Annotated[
    bool | None,
    Option("Put the tokenizer's BOS before each text, as by default.", opposite="--no-bos", makes_another_run=True),
]
Ambiguous = Annotated[str | None, Option("A suite's ambiguous condition.")]
Unambiguous = Annotated[str | None, Option("A suite's unambiguous condition.")]
CriticalRegion = Annotated[int | str | None, Option("A suite's disambiguating region, by number or name.")]
BlocksToPatch = Annotated[int | Sequence[int] | None, Option("Patch this block's output. Repeatable.", min=0)]
PatchEveryBlock = Annotated[bool, Option("Patch every block.")]
WordsBefore = Annotated[
    int | Sequence[int] | None, Option("The site, in words before the disambiguator: 1, or 1 and 2 for a map.", min=1)
]
Lines = Annotated[bool | None, Option("The file is plain text, with a sentence to a line.")]
SentenceColumn = Annotated[str | Sequence[str] | None, Option("A column of sentences. Repeatable.")]
WordColumn = Annotated[str | None, Option("The column of words, in a table with one to a row.")]
GroupColumn = Annotated[str | Sequence[str] | None, Option("A column that tells each word's text. Repeatable.")]
RegionColumn = Annotated[str | Sequence[str] | None, Option("A column that holds a region. Repeat, in order.")]
Window = Annotated[int | None, Option("Tokens in a forward: the context, or at most 2048.", min=2)]
Stride = Annotated[int | None, Option("Tokens between windows' starts: half of one.", min=1)]

# init and amend

NewFolder = Annotated[Place, Option("A new folder.", positional=True)]
BuiltInStudy = Annotated[
    Literal["v4", "address", "pairs", "agreement", "garden-path", "ioi"], Option("The built-in study to copy.")
]
AmendedFolder = Annotated[Place, Option("A new folder for the amended study.", positional=True)]
Reason = Annotated[str, Option("Why the study changes. It is shown with the results.")]

# report and export

ReportPlace = Annotated[Place | None, Option("A folder or an .html file. By default, the run folder.")]
ExportFolder = Annotated[Place | None, Option("By default, export/ in the run folder.")]
FigureFormat = Annotated[Literal["pdf", "svg"], Option("The figures' format.")]
ColumnWidth = Annotated[float, Option("Of one-column figures, in inches.", min=2.8, max=20)]
TextWidth = Annotated[float, Option("Of two-column figures, in inches.", min=2.8, max=20)]
Bits = Annotated[bool, Option("Give the word table in bits.")]

# power

PilotRun = Annotated[RunOrPlace | None, Option("A pilot run.", positional=True)]
PilotValues = Annotated[Any, Option('A pilot\'s family values instead, as "0.2, 0.4, 0.1".', command_line_type=str)]
Effect = Annotated[float | None, Option("The effect to detect, in the pilot's units. By default, the pilot's.")]
Contrast = Annotated[str | None, Option("By default, each of the pilot's.")]
Estimate = Annotated[str, Option("The pilot's estimate to use.")]
Power = Annotated[float, Option("The chance of an interval that excludes zero.")]
Hypotheses = Annotated[int | None, Option("How many the study will have. By default, the pilot's.", min=1, max=50)]
Accuracy = Annotated[float | None, Option("Give the gate's pass rate for a model this often right.")]
GateFamilies = Annotated[int | None, Option("Development families in that gate.", min=1)]

# The groups
MATERIALS = {"families": Families, "demonstrations": Demonstrations, "pairs": Pairs}
CHOICES = {
    "construction": Construction,
    "chat": Chat,
    "bos": Bos,
    "text": Text,
    "precision": Precision,
    "direction": Direction,
}
SUBSPACE = {"subspace": Subspace, "rank": Rank, "fit_on": FitOn, "seed": Seed}
PATCH = {"edit": Edit, "dose": Dose, "vector": Vector, "direction": Direction, "to": To, **SUBSPACE}
PATCH |= {"control": Control, "given": Given, "outcome": Outcome, "generate": Generate, "read": Read, "keys": Keys}
PATCH |= {"dictionary": Dictionary}
CIRCUIT = {"of": Of, "region": UnitRegion, "size": Size}

F = TypeVar("F", bound=Callable[..., Any])


def takes(*groups: dict[str, Any]) -> Callable[[F], F]:
    """Add these groups' options to a function's signature. Each is None by default, and arrives in its `**options`."""
    added = {name: annotation for group in groups for name, annotation in group.items()}

    def with_them(function: F) -> F:
        signature = inspect.signature(function)
        *named, options = signature.parameters.values()
        for name, annotation in added.items():
            named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        function.__signature__ = signature.replace(parameters=[*named, options])  # type: ignore[attr-defined]
        function.__annotations__ |= added
        return function

    return with_them
