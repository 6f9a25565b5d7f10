"""Run a float32 model in float64, one operation at a time, leaving its weights as they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map


def _is(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == dtype


class _Widened(TorchFunctionMode):
    """Embeddings come out wide, whatever meets a wide tensor is widened, and the model's casts do not narrow."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wide = any(_is(value, torch.float64) for value in tree_leaves((args, kwargs)))

        def widened(value: Any) -> Any:
            if is_wide and _is(value, torch.float32):
                return value.double()
            return torch.float64 if is_wide and value is torch.float32 else value

        if function is torch.Tensor.float and is_wide:
            return args[0]
        wide_args, wide_kwargs = tree_map(widened, (args, kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            wide_args = (args[0], *wide_args[1:])  # a copy would take the write
        result = function(*wide_args, **wide_kwargs)
        return result.double() if function is torch.nn.functional.embedding else result


@contextmanager
def widened(module: Any) -> Iterator[None]:
    """Run the model in float64, for the length of a `with` block.

    Routed experts run one by one meanwhile, since their grouped product refuses float64.
    """
    config = module.config.get_text_config()
    experts = config._experts_implementation  # noqa: SLF001
    config._experts_implementation = "eager"  # noqa: SLF001
    try:
        with _Widened():
            yield
    finally:
        config._experts_implementation = experts  # noqa: SLF001
