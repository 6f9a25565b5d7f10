"""Simulated devices. Every tensor stays on the CPU, but says that it lies elsewhere and must not be mixed."""

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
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
            return self.move(args[0], [*args[1:], *kwargs.values()] if name == "to" else [CPU])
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

    def move(self, tensor, targets):
        device, dtype = place(tensor), tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                device, dtype = place(target), target.dtype
            elif isinstance(target, str | torch.device):
                device = torch.device(target)
            elif isinstance(target, torch.dtype):
                dtype = target
        return put(tensor.to(dtype, copy=device != place(tensor)), device)


def spread(module):
    """As accelerate does: the later half of a Llama-like model goes on a second card, and a cache is not moved."""
    body = module.model
    parts = [body.embed_tokens, body.rotary_emb, *body.layers, body.norm, module.lm_head]
    for index, part in enumerate(parts):
        device = torch.device("cuda", int(index >= len(parts) / 2))
        for tensor in (*part.parameters(), *part.buffers()):
            put(tensor, device)
        hook = AlignDevicesHook(skip_keys=module._skip_keys_device_placement)
        add_hook_to_module(part, hook)
        hook.execution_device = device
    return module
