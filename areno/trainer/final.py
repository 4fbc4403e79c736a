"""final/ and best/: a result of a run, as plain PEFT or transformers loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor

from areno.engine.registry import unwrapped
from areno.engine.wrappers import with_towers
from areno.errors import RunStoppedError
from areno.models import added_streams
from areno.models.load import quiet_transformers, stop_router_loss
from areno.recipe import Recipe
from areno.runs import atomic
from areno.runs.checkpoint import check_finite
from areno.runs.folder import RunFolder
from areno.trainer.distributed.devices import whole
from areno.trainer.learner import Learner
from areno.trainer.memory import filler


def save_result(path: Path, learner: Learner, recipe: Recipe, record: dict[str, Any]) -> None:
    """The trained weights in float32, the tokenizer, and the run's record, so that a copy of the folder stands alone.

    Training goes on after best/ is written, so this must leave the model as it is.
    """
    if not learner.logprobs([filler(16)])[0][0].isfinite().all():  # finite weights can still be far too large
        raise RunStoppedError(
            "the trained model's output is not finite, so it was not saved; a lower train.lr may help"
        )
    is_adapter = isinstance(learner.model, PeftModel)
    with with_towers(unwrapped(learner.model)):
        state = learner.model.state_dict(keep_vars=True)
    saved = {name: tensor for name, tensor in state.items() if tensor.requires_grad or not is_adapter}
    on_host: dict[Tensor, Tensor] = {}  # by weight, so that tied weights stay one tensor
    for tensor in dict.fromkeys(saved.values()):
        gathered = whole(tensor.detach())
        if learner.devices.is_main:
            on_host[tensor] = gathered.to("cpu", copy=True)  # a copy is no view of a fused layer's buffer

    def write() -> None:
        weights = {name: on_host[tensor] for name, tensor in saved.items()}
        check_finite(weights)
        with atomic.writing(path) as draft, quiet_transformers():
            draft.mkdir()
            rest = state | weights
            if added_streams.has_streams(learner.model):
                rest = added_streams.save_streams(rest, draft)
            # The base's embeddings are frozen, and an added token's row is part of the adapter.
            options = {"save_embedding_layers": False} if is_adapter else {}
            learner.model.save_pretrained(draft, state_dict=rest, **options)
            try:
                learner.tokenizer.save_pretrained(draft)
            except Exception as error:  # the tokenizers library has no class for a full disk
                raise OSError(str(error)) from error
            RunFolder(draft).seal(recipe, record)

    with _without_router_loss(learner.model), with_towers(unwrapped(learner.model)):
        learner.devices.on_main(write)


@contextmanager
def _without_router_loss(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    balancing = getattr(config, "output_router_logits", False)
    stop_router_loss(model)
    try:
        yield
    finally:
        if balancing:
            config.output_router_logits = True
