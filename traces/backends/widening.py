"""Run a model, or its last layers, in a wider precision, one operation at a time. Its weights stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ..devices import input_device

_AT_ONCE = 2**23  # numbers of a weight that are widened at a time. An output head may have a hundred times as many.


class _Widened(TorchFunctionMode):
    """Embeddings come out wide, whatever meets a wide tensor is widened, and the model's casts do not narrow."""

    def __init__(self, wide: torch.dtype) -> None:
        super().__init__()
        self.wide = wide

    def _is_narrow(self, dtype: Any) -> bool:
        return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < self.wide.itemsize

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and self._is_narrow(value.dtype):
            return value.to(self.wide)
        return self.wide if self._is_narrow(value) else value

    def _linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = weight.split(max(1, _AT_ONCE // weight.shape[1]))
        product = torch.cat([self._widened(rows) @ self._widened(part).T for part in parts], dim=-1)
        return product if bias is None else product + self._widened(bias)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding:
            return function(*args, **kwargs).to(self.wide)
        if not any(isinstance(each, torch.Tensor) and each.dtype == self.wide for each in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        if function is torch.Tensor.float:
            return args[0]
        if function is torch.nn.functional.linear and args[1].numel() > _AT_ONCE:
            return self._linear(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(self._widened, (args, kwargs))
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            wide_args = (args[0], *wide_args[1:])  # a copy would take the write
        return function(*wide_args, **wide_kwargs)


@contextmanager
def in_float64(module: Any) -> Iterator[None]:
    """Run the model in float64, for the length of a `with` block.

    Routed experts run one by one meanwhile, since their grouped product refuses float64.
    """
    config = module.config.get_text_config()
    experts = config._experts_implementation  # noqa: SLF001
    config._experts_implementation = "eager"  # noqa: SLF001
    try:
        with _Widened(torch.float64):
            yield
    finally:
        config._experts_implementation = experts  # noqa: SLF001


def end_in_float32(module: Any, last_block: Any) -> None:
    """Make a model below float32 compute all that follows its last block in float32: the final norm and the head.

    In bfloat16, a logit near 100 is rounded to the nearest half.
    """
    for layer in _layers_after(module, last_block):
        if hasattr(layer, "_hf_hook"):
            _widen_its_class(layer)
        else:
            layer.forward = partial(_in_float32, layer.forward)


def _widen_its_class(layer: Any) -> None:
    """Widen a layer that a device map has hooked. There nnsight runs the class's `forward`, and not the layer's."""
    narrow = type(layer)

    def forward(self: Any, states: torch.Tensor) -> torch.Tensor:
        return _in_float32(partial(narrow.forward, self), states)

    layer.__class__ = type(narrow.__name__, (narrow,), {"forward": forward})
    layer._old_forward = MethodType(forward, layer)  # noqa: SLF001


def _in_float32(forward: Callable[..., torch.Tensor], states: torch.Tensor) -> torch.Tensor:
    if states.dtype == torch.float64:
        return forward(states)
    with _Widened(torch.float32):
        return forward(states.float())


def _layers_after(module: Any, last_block: Any) -> list[Any]:
    """The layers that run after the last block, found by a forward, since each architecture names them otherwise."""
    ran: list[Any] = []
    leaves = [layer for layer in module.modules() if not any(layer.children())]
    with torch.no_grad(), ExitStack() as hooks:
        for layer in [last_block, *leaves]:
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: ran.append(layer)))
        module(input_ids=torch.ones(1, 2, dtype=torch.long, device=input_device(module)))
    return ran[ran.index(last_block) + 1 :]
