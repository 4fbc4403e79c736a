"""Proves on the user's own model that a branch scores as it does alone, and that no branch sees another.

A few sequences go through the scorer twice, forwards and backwards: packed side by side, and as trees. That happens on
the device and in the dtype of the run, so it also tries the kernels that trees take.

1. The scores must be the same both times. So must each block's hidden states, and a shared token must get the sum of
   its copies' gradients. After each block, both passes go on from the values of a token's first copy, so that depth
   does not amplify rounding.
2. One branch and one tree have no trained token, and lie before the others. No gradient may reach them. A zero is exact
   in every precision, so this finds a leak that is far smaller than the rounding of bfloat16.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from areno import compat
from areno.data import Row, TokenSequence
from areno.data.batch import Batch, collate
from areno.data.prefixes import Forest, Sharing
from areno.data.shared_batch import collate_shared
from areno.engine import Needs
from areno.engine.blocks import after_each_block
from areno.engine.packing import rounding_share
from areno.engine.probe import quietly, some_tokens, tolerance_for
from areno.engine.registry import unwrapped
from areno.errors import RunStoppedError
from areno.trainer.scorer import Scorer

LONGEST = 260
"""Half is trunk and half a branch, so that attention has whole tiles to take without a mask, and to pass over."""


class Key(NamedTuple):
    """Names a tensor of a pass."""

    path: str
    call: int
    """A block may be called several times."""
    kind: Literal["output", "gradient"]
    """Its output, or that output's gradient."""


def sharing_fault(scorer: Scorer, sharing: Sharing) -> str | None:
    """Why this patched model cannot share prefixes. None if it can. Under FSDP all devices must ask at once."""
    needs, scorer.needs = scorer.needs, Needs()
    try:
        return _difference(scorer, sharing._replace(shortest=1))
    except Exception as error:  # such as a kernel's that does not compile or launch. The run needs none of those
        summary = " ".join([f"{type(error).__name__}:", *str(error).strip().splitlines()[-1:]])
        _recover(scorer, summary)
        return f"a trial with shared prefixes failed ({summary})"
    finally:
        scorer.needs = needs


def _recover(scorer: Scorer, cause: str) -> None:
    """After a bad memory access, CUDA refuses all further work in this process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if isinstance(scorer, FSDPModule):
            compat.abandon_pass(scorer)
    except RuntimeError as error:
        raise RunStoppedError(
            f"a trial with shared prefixes failed beyond recovery ({cause}). Set engine.share_prefixes: false"
        ) from error


def _difference(scorer: Scorer, sharing: Sharing) -> str | None:
    root = unwrapped(scorer.model)
    rows, tolerance = _rows(root, min(sharing.longest or LONGEST, LONGEST)), tolerance_for(root, scorer.dtype)
    comparison, allowed = _Comparison(Forest(rows, sharing)), rounding_share(root)
    packed = collate(rows, target_count=sum(row.token_count for row in rows))  # so its last layer finishes every token
    with quietly(root), torch.autocast(root.device.type, enabled=False):  # the scorer has its own, as in a step
        alone = _run(scorer, packed, comparison.record)[: packed.target_count]
        shared = _run(scorer, collate_shared(rows, sharing), comparison.compare)
    comparison.gaps[Key("the head", 1, "output")] = float((shared - alone).norm() / alone.norm())
    if any(leak > allowed for leak in comparison.leaks):
        return "some layers carry information from one branch into another"
    for (path, _, kind), gap in comparison.gaps.items():
        if not gap <= tolerance / (5 if kind == "output" else 1):  # as in the two other probes
            return f"a branch does not give the result that it gives alone: the {kind} of {path} is {gap:.1%} off"
    return None


def _rows(root: Any, longest: int) -> list[Row]:
    """Forks at the end of a trunk, in a branch, and nearer the start than a convolution reaches.

    A branch's first id is its number, which sorts the two untrained ones first.
    """
    words, half = some_tokens(root, 2 * LONGEST)[0].cpu().numpy().astype(np.int32), longest // 2
    path = np.concatenate([[9], words[1:half], [2], words[half + 1 : longest]]).astype(np.int32)
    # How many tokens each keeps of that path, and how many it adds.
    forks, rows = [(0, 5), (half, 7), (half, longest - half), (half + 9, 6), (2, 9), (2, 2)], []
    for number, (kept, added) in enumerate(forks):
        own = path[kept:] if number == 2 else np.append(np.int32(number), words[LONGEST + 9 * number :][: added - 1])
        ids = np.append(path[:kept], own)
        rows.append(Row((TokenSequence(ids, (np.arange(len(ids)) >= kept) & (number >= 2)),)))
    return rows


def _run(scorer: Scorer, batch: Batch, follow: Callable[[Key, Tensor], Tensor]) -> Tensor:
    """The scores. Each block goes on from what `follow` makes of its output, and of that output's gradient."""
    root = unwrapped(scorer.model)
    embedding = root.get_input_embeddings()
    batch, calls, leaves = batch.to(embedding.weight.device), Counter[str](), []

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    def visit(path: str, hidden: Tensor) -> Tensor:
        if hidden.shape[:2] != (1, batch.token_count):  # such as the last layer's MLP, on the tokens that are read
            return hidden
        calls[path] += 1
        hidden = follow(Key(path, calls[path], "output"), hidden.detach()) + (hidden - hidden.detach())
        if hidden.requires_grad:
            hidden.register_hook(partial(follow, Key(path, calls[path], "gradient")))
        return hidden

    with embedding.register_forward_hook(start_graph), after_each_block(root, visit, embedding):
        logprobs = scorer(batch).logprobs
    torch.autograd.grad(logprobs.sum(), leaves[0])
    return logprobs.detach()


class _Comparison:
    """`record` follows the packed pass, and then `compare` the shared one."""

    def __init__(self, forest: Forest) -> None:
        self.gaps: dict[Key, float] = {}
        self.leaks: list[float] = []
        self._truths: dict[Key, Tensor] = {}
        self._scales: dict[Key, float] = {}
        self._token_of_copy = torch.from_numpy(np.concatenate(forest.paths))
        self._a_copy = torch.from_numpy(np.unique(self._token_of_copy.numpy(), return_index=True)[1])

        trained = [path for path, own in zip(forest.paths, forest.sequences, strict=True) if own.target_count]
        token, (firsts, _) = np.arange(forest.token_count), forest.runs
        self._idle = torch.from_numpy(~np.isin(token, np.concatenate(trained)))
        # A wrong start shows most in a branch's first token, and a lost gradient in the token before it.
        at_forks = {"output": firsts[forest.positions[firsts] > 0], "gradient": forest.parents[firsts]}
        self._at_forks = {kind: torch.from_numpy(np.isin(token, own)) for kind, own in at_forks.items()}

    def record(self, key: Key, x: Tensor) -> Tensor:
        copies = x[0].flatten(1).cpu().float()
        if key.kind == "output":
            self._truths[key] = copies[self._a_copy].to(x.dtype)
            return self._truths[key][self._token_of_copy].view(x.shape).to(x)
        self._truths[key] = torch.zeros(len(self._idle), copies.shape[1]).index_add_(0, self._token_of_copy, copies)
        # Each layer starts at a scale that float16 neither overflows nor loses. Both passes have all the layers.
        self._scales[key] = max(float(copies.abs().max()), 1e-30) if key.path[-1].isdecimal() else 1.0
        return (x.float() / self._scales[key]).to(x)

    def compare(self, key: Key, x: Tensor) -> Tensor:
        gradient = self._truths.get(key._replace(kind="gradient"))
        if gradient is None or not gradient.any():  # the scores do not depend on this block, as on an indexer
            return x
        found, truth = x[0].flatten(1).cpu().float(), self._truths[key].float()
        gaps, sizes = (found - truth).norm(dim=1), truth.norm(dim=1)
        if key.kind == "gradient":
            self.leaks.append(float(found[self._idle].nan_to_num(torch.inf).abs().max() / truth.abs().max()))
            sizes = sizes.clamp_min(0.01 * sizes.max())  # a far token's may be no more than rounding
            truth = truth * ~self._idle[:, None] / self._scales[key]
        matters = gradient.any(1) & ~self._idle  # the last layer need not finish the others
        errors = gaps / sizes.clamp_min(1e-30)
        # The worst token would not do: rounding can tip a router's near tie, and send a token to another expert.
        at_forks, overall = errors[matters & self._at_forks[key.kind]], errors[matters]
        self.gaps[key] = float(torch.maximum(at_forks.quantile(0.5), overall.quantile(0.9)))
        return truth.view(x.shape).to(x)
