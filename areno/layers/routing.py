"""The auxiliary loss that keeps a router from sending all tokens to a few experts (Fedus et al., 2021).

With f[e] how often the tokens choose expert e, and p[e] their mean probability of it, both over all layers:

    loss = experts · Σ f[e] p[e]
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.attention.documents import Documents


def router_loss(
    model: Any, outputs: Any, inputs: Mapping[str, Any], documents: Documents | None, trained: Tensor | None
) -> Tensor | None:
    """None unless `output_router_logits` is on, as in transformers, which takes f and p over the whole batch.

    That changes with packing, the micro-batch size and the number of devices. So given `documents`, each is balanced on
    its own, and weighs as much as its tokens that are true in `trained` [B · T]: those that predict a trained one.
    """
    router_logits = outputs.get("router_logits")  # [B · T, experts] for each layer
    if not router_logits:
        return None
    chosen = model.config.get_text_config().num_experts_per_tok
    probabilities = torch.zeros_like(router_logits[0], dtype=torch.float32)
    choices = torch.zeros_like(probabilities)
    for logits in router_logits:
        layer = logits.softmax(-1, dtype=torch.float32)
        probabilities = probabilities + layer
        choices.scatter_add_(1, layer.topk(chosen).indices, torch.ones_like(choices))

    if documents is not None and documents.branches:
        return _over_branches(probabilities, choices, documents, len(router_logits))
    mask = inputs.get("attention_mask")
    real = torch.ones_like(choices[:, :1]) if mask is None else mask.reshape(-1, 1).float()
    if documents is None or trained is None:
        owners, weights = torch.zeros_like(real[:, 0], dtype=torch.long), real
    else:
        batch, length = documents.starts.shape  # a document goes by the index of its first token among all
        owners = (documents.starts + length * torch.arange(batch, device=trained.device)[:, None]).flatten()
        weights = trained[:, None].float()

    def over_document(counts: Tensor) -> Tensor:
        """Each token's row replaced by its document's total. Whole numbers add up alike in any order."""
        return torch.zeros_like(counts).index_add_(0, owners, counts)[owners]

    decisions = over_document(real).clamp(min=1) * len(router_logits)
    frequencies = over_document(choices * real) / decisions
    shares = over_document(weights) / weights.sum().clamp(min=1)
    return choices.shape[1] * (shares * frequencies * real / decisions * probabilities).sum()


def _over_branches(probabilities: Tensor, choices: Tensor, documents: Documents, layers: int) -> Tensor:
    """The same for each sequence of a row of trees. A shared token counts in all the sequences that hold it.

    A sequence goes by its last token. Token j belongs to those that end from j up to `ends[j]`, so running sums serve.
    """
    assert documents.branches
    ends, targets = documents.ends[0].long(), documents.branches.target_counts
    changes = F.pad(choices, (0, 0, 0, 1)).index_add_(0, ends, -choices)[:-1]  # whole numbers, as above
    decisions = (documents.branches.positions[0] + 1.0) * layers
    weighted = changes.T.cumsum(1) * (targets / targets.sum().clamp(min=1) / decisions**2)
    before = F.pad(weighted.cumsum(1), (1, 0))
    return choices.shape[1] * ((before[:, ends] - before[:, :-1]).T * probabilities).sum()
