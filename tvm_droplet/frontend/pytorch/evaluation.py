"""A module as its ``eval()`` would leave it, while the user's own stays as it is."""

import contextlib
import copy
from collections.abc import Iterator

import torch

from .steps import step

_SWITCHES = "train", "eval"


class Evaluated:
    def __init__(self, module: torch.nn.Module) -> None:
        self._original = self._module = module
        # Its own train() may do anything, such as merge an adapter's weights, and train(True) need
        # not undo that exactly. So it gets a copy, which other modules are spared.
        if any(map(_has_own_switch, module.modules())):
            with step(f"put a copy of {type(module).__name__} into evaluation mode"):
                self._module = _copy_of(module)
                self._module.eval()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[torch.nn.Module]:
        """The original's flags are cleared for a copy too, whose closures may refer to it."""
        modes = {part: part.training for part in self._original.modules()}
        for part in modes:
            part.training = False
        try:
            yield self._module
        finally:
            for part, mode in modes.items():
                part.training = mode


def _has_own_switch(part: torch.nn.Module) -> bool:
    if isinstance(part, torch.fx.GraphModule):  # a program's module has them only to refuse
        return False
    methods = {name: getattr(getattr(part, name), "__func__", None) for name in _SWITCHES}
    return any(method is not getattr(torch.nn.Module, name) for name, method in methods.items())


def _copy_of(module: torch.nn.Module) -> torch.nn.Module:
    # PyTorch does not copy a tensor that was computed from a parameter, as weight_norm keeps one.
    copies: dict[int, object] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    twin = copy.deepcopy(module, copies)
    for part in twin.modules():
        if isinstance(part, torch.fx.GraphModule):
            for name in _SWITCHES:
                vars(part).pop(name, None)
    return twin
