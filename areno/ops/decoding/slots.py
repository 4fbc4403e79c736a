"""Takes the rows' recurrent states out of the cache and puts them back, around a pass over several tokens."""

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.decoding.cache import NEW, PAST, SLOT, Buffer, Continuation


def recalled(states: Buffer, continuation: Continuation) -> Tensor:
    """Each row's state, which is 0 before its first token."""
    places = continuation.places
    if use_triton(places):
        from areno.ops.decoding.kernels.states import move_states

        return move_states(states.tensor.new_empty(len(places), *states.tensor.shape[1:]), states, places, keeps=False)
    own = states.tensor.index_select(0, places[:, SLOT])
    return own.masked_fill_((places[:, PAST] == 0).view(-1, *[1] * (own.ndim - 1)), 0)


def keep(own: Tensor, states: Buffer, continuation: Continuation) -> None:
    """Leaves the slots of idle rows alone."""
    own, places = own.to(states.tensor.dtype), continuation.places
    if use_triton(places):
        from areno.ops.decoding.kernels.states import move_states

        move_states(own.contiguous(), states, places, keeps=True)
    else:
        is_busy = places[:, NEW] > 0
        states.tensor[places[is_busy, SLOT]] = own[is_busy]
