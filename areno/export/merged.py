"""A transformers model with the adapter folded in. The sum is taken in float32, on the CPU, and rounded once."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from areno import compat
from areno.engine import auto_class
from areno.export import ExportError
from areno.export.fidelity import check_tokenizer, distance, logits, probe, require_close
from areno.layers.fp8 import Fp8Linear
from areno.models.adapters import load_adapter
from areno.models.load import load_run
from areno.models.saved import SavedModel

log = logging.getLogger(__name__)

SHARD_SIZE = "5GB"

ROUNDING = {"nf4": 0.02, "fp8": 0.2}
"""A quantized layer also rounds its input, which no merged model does: to bfloat16 at worst, and to FP8."""


class Written(NamedTuple):
    trained: Tensor
    """The trained model's logits on the probe."""
    error: float
    """The written model's distance from them."""


def write_merged(saved: SavedModel, folder: Path, dtype: str) -> Written:
    _, ids = probe(saved)
    model, trained, untuned = _merged(saved, ids)
    stored = _round(model, getattr(torch, dtype))
    rounded = logits(model, ids)
    if not rounded.isfinite().all():
        raise ExportError(f"the weights do not fit {dtype}. Use --dtype bfloat16 or float32")
    error = distance(rounded, trained)
    if dtype != "float32" and untuned is not None and error > distance(untuned, trained) / 2:
        log.warning("rounding to %s moves the logits about as far as training did. --dtype float32 would not", dtype)

    for weight in stored:
        weight.data = weight.data.to(getattr(torch, dtype))
    _set_stop_tokens(model, saved)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    saved.encoder.tokenizer.save_pretrained(folder)
    model_class, trust = auto_class(model.config), saved.recipe.model.trust_remote_code
    del model, stored

    reloaded = model_class.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trust)
    require_close(logits(reloaded, ids), rounded, "saving and loading")
    check_tokenizer(saved, folder)
    return Written(trained, error)


def _merged(saved: SavedModel, ids: list[int]) -> tuple[Any, Tensor, Tensor | None]:
    """The merged model, the trained model's logits, and those without its adapter if it has one."""
    assert saved.run
    model = load_run(saved.run, dtype=torch.float32, device="cpu")
    trained = logits(model, ids)
    if not isinstance(model, PeftModel):
        return model, trained, None

    if (quantize := saved.recipe.model.quantize) != "none":
        # The adapter learnt to go with the rounded weights, so it is added to those and not to the original ones.
        model = load_adapter(_dequantized(model.unload()), saved.run.final).eval()
        require_close(logits(model, ids), trained, f"dequantizing {quantize}", ROUNDING[quantize])
    adapted = logits(model, ids)
    with model.disable_adapter():
        untuned = logits(model, ids)
    _untie_if_adapted(model)
    model = model.merge_and_unload()
    require_close(logits(model, ids), adapted, "merging the adapter")
    return model, trained, untuned


def _dequantized(model: Any) -> Any:
    if getattr(model, "is_quantized", False):
        model.dequantize(dtype=torch.float32)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Fp8Linear):
            dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
            dense.weight, dense.bias = nn.Parameter(layer.weight.float() * layer.scales), layer.bias
            model.set_submodule(path, dense)
    return model


def _untie_if_adapted(model: Any) -> None:
    """An adapter on the head or on the embeddings makes them differ, and one tensor can no longer hold both."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    embeddings, head = (table.get_base_layer() if isinstance(table, LoraLayer) else table for table in tables)
    if any(isinstance(table, LoraLayer) for table in tables) and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        model.get_base_model().all_tied_weights_keys = {}


@torch.no_grad()
def _round(model: Any, dtype: torch.dtype) -> list[nn.Parameter]:
    """Rounds to values that `dtype` holds, but for the weights that the model keeps in float32. Gives the others."""
    kept = compat.kept_in_float32(model)
    weights = [weight for name, weight in model.named_parameters() if not any(part in name for part in kept)]
    for weight in weights:
        weight.copy_(weight.to(dtype))
    return weights


def _set_stop_tokens(model: Any, saved: SavedModel) -> None:
    """A base model stops only at the end of a text. The tuned one has learnt to end its turn."""
    settings = model.generation_config
    before = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    stops = dict.fromkeys([*saved.encoder.stop_ids, *before])
    settings.eos_token_id = [token for token in stops if token is not None]
    settings.pad_token_id = saved.encoder.pad_id
    compat.keep_as_set(settings)
