"""What areno needs to know of an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from areno.layers.head import Head
from areno.layers.role import Role

TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
"""A small decoder, for a plugin's `tiny` to start from."""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """Which class of module plays which role in an architecture. See docs/plugins.md.

    Example:
        Plugin(model_types=("llama",), roles={"LlamaRMSNorm": RMSNorm(), "LlamaMLP": GatedMLP()}, tiny=TINY)
    """

    model_types: tuple[str, ...]
    """The values of `config.model_type` that it serves."""
    roles: Mapping[str, Role]
    """The role of each class of module, by the class's name."""
    head: Head = field(default_factory=Head)
    """Where the backbone is, and what happens to the logits."""
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    """The linear layers that `targets: auto` adapts, by the end of their path. Those a model lacks are passed over."""
    expert_targets: tuple[str, ...] = ()
    """The 3-D parameters that `lora.experts` adapts, by the end of their path."""
    host_tables: tuple[str, ...] = ()
    """Embeddings that are only looked up, by the end of their path. On a small card they stay on the host."""
    auto_class: str = "AutoModelForCausalLM"
    """The class of transformers that loads it."""
    needs_masks: bool = False
    """Whether it has attention layers that no role stands in for."""
    capturable: bool = True
    """Whether a step fits in a CUDA graph: no layer waits for the host or has shapes that vary with the data."""
    tiny: Mapping[str, Any]
    """The config of a model that is small, yet has every feature that the roles must honour."""
    redraw: Callable[[Any], None] | None = None
    """Gives the tiny model values under which its special parameters matter, after all have been drawn at random."""
