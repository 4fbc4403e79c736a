"""An optimiser's update of one weight, in place, on values that are stored in fewer bits than they are computed in.

A bfloat16 weight has 8 significant bits, and most of fine-tuning's updates are smaller than its last one. So a byte
beside it, the remainder, holds the next 8. The model computes with the nearest bfloat16 of that value, as autocast does
with a float32 weight. What falls below the remainder, or below a moment's last bit, is rounded up or down at random
with the odds that keep its mean. The draws are a hash of the step, the weight and the element, so a step repeats.
"""

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.update import reference
from areno.ops.update.reference import BLOCK, Rule, State, exact

__all__ = ["BLOCK", "Rule", "State", "exact", "update"]


def update(weight: Tensor, gradient: Tensor, state: State, scalars: Tensor, rule: Rule) -> None:
    """AdamW's step where `state` has moments, and otherwise a step of plain descent.

    `scalars` is float32 [5]: the learning rate, a factor on the gradient, the number of the step, and Adam's two bias
    corrections. Step number 0 changes nothing, which is how a GPU skips an update without the host.
    """
    if not weight.numel():
        return
    if use_triton(weight) and weight.is_contiguous():
        from areno.ops.update.kernels import launch

        launch(weight, gradient.contiguous(), state, scalars, rule)
    else:
        reference.update(weight, gradient, state, scalars, rule)
