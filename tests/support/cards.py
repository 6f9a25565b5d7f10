"""Simulated devices. Every tensor stays on the CPU, but says that it lies elsewhere and must not be mixed."""

from functools import partial

import torch
from accelerate import dispatch_model
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


def place(tensor):
    return getattr(tensor.untyped_storage(), "place", CPU)


def put(tensor, device):
    tensor.untyped_storage().place = device
    return tensor


class Cards(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return place(args[0])
        if name in ("to", "cpu"):
            how = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
            return self.move(args[0], [*args[1:], *kwargs.values()] if name == "to" else [CPU], **how)
        if function is torch.device and type(args[0]) is int:
            return torch.device("cuda", args[0])
        if function is torch.autograd.grad:  # a gradient lies where its tensor does
            return tuple(put(each, place(of)) for each, of in zip(function(*args, **kwargs), args[1], strict=True))
        if function is torch.Tensor.register_hook:
            return function(args[0], partial(self.hooked, args[1], place(args[0])))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name in ("__getitem__", "__setitem__"):  # an index may lie on the CPU
            indices = [id(each) for each in tree_leaves(args[1])]
            tensors = [each for each in tensors if id(each) not in indices or place(each) != CPU]
        places = {place(each) for each in tensors if each.ndim or place(each) != CPU}
        if len(places) > 1 or (name in ("numpy", "__array__") and places - {CPU}):
            raise RuntimeError(f"{name} met tensors on {sorted(map(str, places))}")
        device = torch.device(kwargs.pop("device", None) or next(iter(places), CPU))
        result = function(*args, **kwargs)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                put(each, device)
        return result

    def hooked(self, hook, device, gradient):
        with self:
            return hook(put(gradient.clone(), device))

    def move(self, tensor, targets, copy=False, **how):
        device, dtype = place(tensor), tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                device, dtype = place(target), target.dtype
            elif isinstance(target, str | torch.device):
                device = torch.device(target)
            elif type(target) is int:
                device = torch.device("cuda", target)
            elif isinstance(target, torch.dtype):
                dtype = target
        return put(tensor.to(dtype, copy=copy or device != place(tensor), **how), device)


def spread(module):
    """By accelerate itself: the embeddings and the earlier blocks on one card, and the rest on a second."""
    [(path, blocks)] = [(path, each) for path, each in module.named_modules() if isinstance(each, torch.nn.ModuleList)]
    parent, _, _ = path.rpartition(".")
    device_map = {f"{path}.{index}": int(index >= len(blocks) / 2) for index in range(len(blocks))}
    for name, _ in module.get_submodule(parent).named_children():
        if f"{parent}.{name}" != path:
            device_map[f"{parent}.{name}"] = int("norm" in name or name == "ln_f")
    device_map |= {name: 1 for name, _ in module.named_children() if name != parent}
    with Cards():
        return dispatch_model(module, device_map, skip_keys=module._skip_keys_device_placement)
