"""The language-model head and its loss, without the full logits."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from areno import compat
from areno.layers.backbone import Positions, by_name
from areno.layers.linear import is_plain_linear
from areno.layers.role import Role, has_cache, role_of, stock
from areno.ops.attention.documents import Documents
from areno.ops.backend import compute_dtype
from areno.ops.download import Download
from areno.ops.logprobs import linear_logprobs
from areno.ops.logprobs.chunked import chunks, wide_linear
from areno.ops.logprobs.divergence import Predictions, linear_divergence
from areno.ops.logprobs.reference import IGNORED, Kind, capped, divergence, entropy

AuxiliaryLoss = Callable[[Any, Any, Mapping[str, Any], Documents | None, Tensor | None], Tensor | None]


@dataclass(frozen=True)
class Head(Role):
    """Plays the whole causal model: the backbone, then softcap · tanh(scale · head(hidden) / softcap)."""

    name = "loss head"

    backbone: str = "model"
    """The path of the module that gives the last hidden states."""
    scale: Callable[[Any], float] | None = None
    """The factor on the logits, from the config."""
    softcap: Callable[[Any], float | None] | None = None
    """Their soft cap, from the config."""
    auxiliary_loss: AuxiliaryLoss | None = None
    """A router's loss before weighting, such as `areno.layers.routing.router_loss`."""

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name(module, args, kwargs)
        if not _wants_only_the_loss(module, kwargs):
            return stock(module)(**_with_positions_kept(module, self.backbone, kwargs))
        labels, targets = kwargs.pop("labels"), kwargs.pop("shift_labels", None)
        count = kwargs.pop("num_items_in_batch", None)
        targets = (F.pad(labels[..., 1:], (0, 1), value=IGNORED) if targets is None else targets).flatten()
        trained_rows = _start_finding_rows(targets != IGNORED)
        outputs = self.run_backbone(module, kwargs)
        auxiliary_loss = self.auxiliary_loss(module, outputs, kwargs, None, None) if self.auxiliary_loss else None
        hidden = outputs.last_hidden_state.flatten(0, 1)
        if (rows := trained_rows()) is not None:
            hidden, targets = hidden[rows], targets[rows]
        total = self.logprobs(module, hidden, targets.to(hidden.device), summed=True)
        loss = -total / ((targets != IGNORED).sum() if count is None else count)
        if (addition := weighted(module, auxiliary_loss)) is not None:
            loss = loss + addition
        extras = {name: outputs.get(name) for name in ("hidden_states", "attentions", "router_logits")}
        return MoeCausalLMOutputWithPast(loss=loss, aux_loss=auxiliary_loss, **extras)

    def run_backbone(self, module: Any, inputs: Mapping[str, Any]) -> Any:
        kwargs = {name: value for name, value in inputs.items() if value is not None and name != "logits_to_keep"}
        return module.get_submodule(self.backbone)(**{**kwargs, "use_cache": False, "return_dict": True})

    def logprobs(
        self, module: Any, hidden: Tensor, targets: Tensor, summed: bool, temperature: float = 1.0,
        float32_logits: bool = False, entropies: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """[rows, width] and [rows] to float32 [rows], or to their sum. The options are those of `linear_logprobs`."""
        if is_plain_linear(head := module.get_output_embeddings()):
            scale, softcap = self._scale_and_softcap(module, temperature)
            return linear_logprobs(
                hidden, head.weight, targets, bias=head.bias, scale=scale, softcap=softcap, summed=summed,
                float32_logits=float32_logits, entropies=entropies,
            )  # fmt: skip
        # The head has an adapter, a wrapper or a hook, so it must be called, and rounds its logits.
        if entropies is not None:
            entropies.copy_(self.in_chunks(target_entropy, module, hidden, targets, temperature).detach())
        logprobs = self.in_chunks(target_logprobs, module, hidden, targets, temperature)
        return logprobs.sum() if summed else logprobs

    def logits(self, module: Any, hidden: Tensor) -> Tensor:
        """[rows, width] to [rows, vocabulary], for the sampler. They are those of `logprobs` with `float32_logits`."""
        head, hidden = module.get_output_embeddings(), hidden.to(compute_dtype(module.get_input_embeddings().weight))
        logits = wide_linear(hidden, head.weight, head.bias) if is_plain_linear(head) else head(hidden)
        scale, softcap = self._scale_and_softcap(module, 1.0)
        return logits if scale == 1 and softcap is None else capped(logits, scale, softcap)

    def predictions(self, module: Any, hidden: Tensor, temperature: float) -> Predictions:
        """A teacher's."""
        head = module.get_output_embeddings()
        hidden = hidden.to(compute_dtype(head.weight))
        return Predictions(hidden, head, len(head.weight), *self._scale_and_softcap(module, temperature))

    def divergence(
        self, module: Any, hidden: Tensor, targets: Tensor, teacher: Predictions, kind: Kind, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """As `linear_divergence`."""
        if is_plain_linear(head := module.get_output_embeddings()):
            scale, softcap = self._scale_and_softcap(module, temperature)
            return linear_divergence(
                hidden, head.weight, targets, teacher, kind, bias=head.bias, scale=scale, softcap=softcap
            )
        measure = partial(divergence_from, teacher, kind)
        divergences = self.in_chunks(measure, module, hidden, teacher.states, temperature)
        return (divergences * (targets != IGNORED)).sum(), self.logprobs(module, hidden, targets, False, temperature)

    def in_chunks(
        self, measure: Callable[[Tensor, Tensor], Tensor], module: Any, hidden: Tensor, targets: Tensor,
        temperature: float,
    ) -> Tensor:  # fmt: skip
        """[rows]: `measure(logits, targets)`. The logits exist for a chunk of rows at a time, and again backward."""
        head, (scale, softcap) = module.get_output_embeddings(), self._scale_and_softcap(module, temperature)

        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return measure(capped(head(hidden), scale, softcap), targets)

        hidden = hidden.to(compute_dtype(module.get_input_embeddings().weight))
        pieces = chunks(max(len(hidden), 1), 4 * module.config.get_text_config().vocab_size, hidden.is_cuda)
        return torch.cat([checkpoint(of_chunk, hidden[rows], targets[rows], use_reentrant=False) for rows in pieces])

    def _scale_and_softcap(self, module: Any, temperature: float) -> tuple[float, float | None]:
        config = module.config.get_text_config()
        scale = 1.0 if self.scale is None else self.scale(config)
        softcap = None if self.softcap is None else self.softcap(config)
        return scale / temperature, None if softcap is None else softcap / temperature


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits, targets, reduction="none", ignore_index=IGNORED)


def target_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return entropy(logits) * (targets != IGNORED)


def divergence_from(teacher: Predictions, kind: Kind, logits: Tensor, states: Tensor) -> Tensor:
    """[rows], where `states` are the teacher's for those rows."""
    return divergence(logits, capped(teacher.head(states), teacher.scale, teacher.softcap), kind)


def weighted(model: Any, auxiliary_loss: Tensor | None) -> Tensor | None:
    return None if auxiliary_loss is None else model.config.get_text_config().router_aux_loss_coef * auxiliary_loss


def _wants_only_the_loss(module: Any, kwargs: dict[str, Any]) -> bool:
    keep = kwargs.get("logits_to_keep", 0)
    plain = isinstance(keep, int) and keep == 0 and "ignore_index" not in kwargs and not has_cache(kwargs)
    as_tuple = kwargs.get("return_dict") is False or not module.config.return_dict
    usual_loss = compat.assigned_loss(module) in (None, ForCausalLMLoss)
    return module.training and kwargs.get("labels") is not None and plain and usual_loss and not as_tuple


def _with_positions_kept(module: Any, backbone: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    packed = kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None
    dropped = packed and "position_ids" not in inspect.signature(type(module).forward).parameters
    if dropped and role_of(module.get_submodule(backbone)) is not None:
        return {**kwargs, "attention_mask": Positions(kwargs["position_ids"])}
    return kwargs


def _start_finding_rows(trained: Tensor) -> Callable[[], Tensor | None]:
    """A function that gives the trained rows, or None where picking them out would not pay or cannot be done.

    The host needs their number. It asks now and waits later, when the layers' work is queued, so the GPU never idles.
    """
    if torch.compiler.is_compiling() or (trained.is_cuda and torch.cuda.is_current_stream_capturing()):
        return lambda: None
    counted = Download(trained.sum())

    def rows() -> Tensor | None:
        (count,) = counted.wait()
        return (~trained).byte().argsort(stable=True)[: int(count)] if count < 0.97 * len(trained) else None

    return rows
