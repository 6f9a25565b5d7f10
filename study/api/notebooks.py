"""The functions that have no command, and save no run. Like the commands, each imports its work when called."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Refusal
from ..measure.options import Device, DeviceMap
from . import option

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

    from ..measure.models import LoadedModel


def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    device: Device = None,
    device_map: DeviceMap = None,
    max_memory: str | Sequence[str] | None = None,
    precision: option.Precision = None,
) -> "LoadedModel":
    """Load weights once, for any `model=`: a hub id[@revision], a folder, or a transformers model and its tokenizer.

    While you hold the result, every stage on that model, in that precision, uses it. A model that you loaded is shared,
    and left as it was.
    """
    from patchstudy.analysis.runs.registration import FLOAT32

    from ..measure import loading
    from . import arguments

    if isinstance(model, str | Path):
        options = arguments.stage_options({"device": device, "device_map": device_map, "max_memory": max_memory})
        return loading.load(str(model), options, precision or FLOAT32)
    if device or device_map or max_memory or precision:
        raise Refusal("A model that you have loaded stays where it is, and as it is. Load it yourself as you want it.")
    if arguments.is_module_and_tokenizer(model):
        model, tokenizer = model
    return loading.borrow(model, tokenizer)


@option.takes(option.PATCH, option.CIRCUIT, option.CHOICES)
def patch(
    model: Any,
    pairs: Any,
    sites: option.Sites = None,
    *,
    circuit: option.Circuit = None,
    **options: Any,
) -> "Dataset":
    """Patch these sites together in every pair, with controls. Exploratory: no score is saved.

    `sites` may be a Patch, a Read or a Circuit. `pairs` is a table's path, a CausalGym folder, a DataFrame, or a list
    with a dict for each pair. The ledger notes which families it scores, so those can no longer confirm a study on this
    model.
    """
    from .. import progress
    from ..measure.models import Model
    from ..pairs import kind as minimal_pairs
    from ..pairs.design import TABLE
    from ..pairs.kind import PAIRS
    from ..record.stages import driver
    from . import arguments

    given = arguments.gated_choices(options)  # first, so that any direction is the study's own
    flags = arguments.test_flags(options, sites, circuit)
    request = arguments.request(None, model, None, options, choices=given)
    if len(request.models) != 1:
        raise Refusal("patch takes one model: a hub id, a folder, or what load_model gave.")
    is_a_file = isinstance(pairs, str | os.PathLike)
    table = PAIRS.read(arguments.path(pairs)) if is_a_file else minimal_pairs.table_of(pairs)
    files = PAIRS.gather() | {TABLE: table}
    choices = PAIRS.settled(PAIRS.implied(files) | request.choices)
    design = PAIRS.parse(files, choices).with_flags(flags)
    stage = minimal_pairs.patch(design)
    for warning in minimal_pairs.about_to_use_up(design, is_a_file=is_a_file):
        progress.note(warning)
    return driver.unrecorded(PAIRS, design, stage, Model.named(request.models[0]), request.options, design.precision)


def word_surprisal(
    model: Any,
    sentences: str | Iterable[str],
    *,
    leading_space: bool = False,
    bos: bool = True,
    window: option.Window = None,
    stride: option.Stride = None,
    text: option.Text = None,
    bits: option.Bits = False,
    **options: Any,
) -> "DataFrame":
    """Give the word table of these sentences or passages, on one model or each of several. Nothing is saved."""
    import pandas as pd

    from patchstudy.analysis import word_table

    from ..measure.models import Model
    from ..record.stages import driver, start
    from ..surprisal.kind import SURPRISAL, of_sentences
    from . import arguments

    choices = {"bos": bos, "leading_space": leading_space, "window": window, "stride": stride, "text": text}
    request = arguments.request(None, model, None, options, choices=choices)
    design = of_sentences([sentences] if isinstance(sentences, str) else list(sentences), request.choices)
    models = [Model.named(name) for name in request.models]
    if not models:
        raise Refusal("word_surprisal needs a model: a hub id, a folder, or what load_model gave.")
    results = [
        driver.unrecorded(SURPRISAL, design, SURPRISAL.first, each, request.options)
        for each in start.told_apart(models)
    ]
    return pd.concat([word_table(result, bits=bits) for result in results], ignore_index=True)
