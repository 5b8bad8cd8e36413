"""A stand-in for a GPU: real values on the CPU, which refuse to mix with plain CPU tensors.

It finds tensors that were left on the wrong device. It says nothing of kernels, speed or memory.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from fewlabel.runtime import hardware

aten = torch.ops.aten
SECOND, CPU = torch.device("meta", 1), torch.device("cpu")  # autograd needs a kind that it knows
# As on CUDA, these take their indices from either device.
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_INDEXING |= {aten.index_put.default}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        own = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=SECOND, **layout
        )
        own.held = values
        return own

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"Remote({self.held})"

    def __deepcopy__(self, memo):
        copy = Remote(self.held.clone())
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        memo[id(self)] = copy
        return copy


class _Dispatching(TorchDispatchMode):
    """Sees the operations that make a tensor on the device from none that is there."""

    computed = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.computed += Remote in types
        return _compute(operation, args, kwargs or {})


def _compute(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    destination = kwargs.get("device")
    has_remote = any(isinstance(each, Remote) for each in tensors)
    if not has_remote and destination != SECOND:
        return operation(*args, **kwargs)
    if has_remote and _mixes(operation, args, tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device: {operation}")

    def local(value):
        if isinstance(value, Remote):
            return value.held
        return CPU if isinstance(value, torch.device) and value == SECOND else value

    result = operation(*tree_map(local, args), **tree_map(local, kwargs))
    if destination not in (None, SECOND):
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, Remote(result))
    changed = {id(local(each)): each for each in tensors} if operation._schema.is_mutable else {}

    def remote(value):
        if not isinstance(value, torch.Tensor):
            return value
        return changed[id(value)] if id(value) in changed else Remote(value)

    return tree_map(remote, result)


def _mixes(operation, args, tensors):
    if operation is aten.copy_.default:
        return False
    if operation in _INDEXING and isinstance(args[0], Remote):
        tensors = [each for each in tensors if not any(each is index for index in args[1])]
    is_written = operation._schema.is_mutable and type(args[0]) is torch.Tensor
    return is_written or any(each.ndim and not isinstance(each, Remote) for each in tensors)


def _move(module, convert, recurse=True):
    """`Module._apply`, but each parameter stays the same object, as it does on its way to CUDA."""
    for each in module.modules():
        for weight in each.parameters(recurse=False):
            with torch.no_grad():
                moved = convert(weight)
            if moved is not weight:
                torch.utils.swap_tensors(weight, torch.nn.Parameter(moved, weight.requires_grad))
        for name, buffer in each.named_buffers(recurse=False):
            each._buffers[name] = convert(buffer)
    return module


@contextmanager
def second_device():
    """Every command takes the stand-in for its device. Yields what counts the operations there."""
    adamw = torch.optim.AdamW
    with ExitStack() as stack:
        for owner, name, value in [
            (hardware, "choose_device", lambda asked: SECOND),
            (hardware.Hardware, "synchronize", lambda self: None),
            (torch.optim, "AdamW", lambda groups, fused: adamw(groups, foreach=False)),
            (torch.nn.Module, "_apply", _move),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield stack.enter_context(_Dispatching())
