"""Lets a deep model be judged one block at a time: a layer, or an attention, a mixer or an MLP in a layer.

Depth amplifies rounding until it is as large as a real fault, so no block may inherit the rounding of another.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


@contextmanager
def after_each_block(root: nn.Module, change: Callable[[str, Tensor], Tensor], *others: nn.Module) -> Iterator[None]:
    """Passes the hidden states that each block returns through `change`, with its path. So too those of `others`.

    Norms and projections get no hook, because a fused layer steps aside for one, and it is the fused layer that trains.
    """

    def hook(path: str, module: nn.Module, args: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        if not isinstance(hidden, Tensor):
            return output
        return (change(path, hidden), *output[1:]) if isinstance(output, tuple) else change(path, hidden)

    layers = [layer for stack in root.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    parts = [part for layer in layers for part in layer.children() if list(part.children())]
    blocks = {*others, *layers, *parts}
    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if module in blocks:
                hooks.enter_context(module.register_forward_hook(partial(hook, path)))
        yield


def recording_blocks(module: nn.Module, found: dict[str, Tensor], lead: dict[str, Tensor]) -> Any:
    """A context for a forward pass. `found` gets each block's output, and in the backward pass that output's gradient.

    Where `lead`, the record of an earlier pass, has either of them, this pass goes on from that one instead of its own.
    """

    def follow(name: str, x: Tensor) -> Tensor:
        found[name] = x.detach().clone()
        # Either way the result is a new tensor, whose gradient leaves out any use of `x` inside the block.
        return lead[name] + (x - x.detach()) if name in lead and lead[name].shape == x.shape else x.clone()

    def visit(path: str, hidden: Tensor) -> Tensor:
        hidden = follow(f"the output of {path}", hidden)
        if hidden.requires_grad:
            hidden.register_hook(partial(follow, f"the gradient after {path}"))
        return hidden

    return after_each_block(module, visit)
