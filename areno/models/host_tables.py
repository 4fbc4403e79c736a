"""Large lookup tables that stay in the host's memory, such as Gemma 4's 5.6 GB of embeddings for each layer.

A step reads one row for each token, which a GPU can do straight from pinned memory. So the table's weight is a CUDA
tensor whose address lies on the host. The model, PEFT and CUDA graphs need not know.
"""

import logging
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from areno.engine.registry import plugin_for, unwrapped
from areno.models.folder.weights import skeleton

log = logging.getLogger(__name__)

LARGEST_SHARE = 0.1
"""Of the card's memory, for a table that lives there. From the host, 4,096 of Gemma 4's rows take about 4 ms."""
INPUT_SHARE = 0.05
"""The same for the input embeddings, whose rows are only as wide as the model."""


def large_tables(model: Any, dtype: torch.dtype, device: torch.device) -> dict[str, nn.Embedding]:
    """By path, those that the plugin allows on the host and that this card has no room for."""
    root = unwrapped(model)
    if not (names := _names(root.config, device)):
        return {}
    index = torch.cuda.current_device() if device.index is None else device.index
    memory = torch.cuda.get_device_properties(index).total_memory * torch.cuda.get_per_process_memory_fraction(index)

    def is_large(table: Any) -> bool:
        is_input = table is root.get_input_embeddings()
        if is_input and root.config.get_text_config().tie_word_embeddings:  # the head reads all of it
            return False
        return table.weight.numel() * dtype.itemsize > (INPUT_SHARE if is_input else LARGEST_SHARE) * memory

    return {path: table for path, table in root.named_modules() if path.endswith(names) and is_large(table)}


def device_map(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, so that the tables never pass through the card. `settle` must follow."""
    paths = large_tables(skeleton(config), dtype, device) if _names(config, device) else ()
    return {"": device, **dict.fromkeys(paths, "cpu")}


def settle(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Moves the large tables to pinned memory, from wherever they are."""
    tables = large_tables(model, dtype, device)
    if tables and vars(model).pop("hf_device_map", None):  # accelerate would copy all of a table for each lookup
        remove_hook_from_module(model, recurse=True)
        for module in model.modules():  # it leaves each with its forward of that time, and 4-bit experts get another
            vars(module).pop("forward", None)
    for path, table in tables.items():
        if table.weight.is_cpu or table.weight.untyped_storage().resizable():  # borrowed memory is not
            log.info("%s stays in the host's memory: %.1f GB", path, table.weight.nbytes / 1e9)
            table.weight = nn.Parameter(_on_host(table.weight.data, device), table.weight.requires_grad)


def _names(config: Any, device: torch.device) -> tuple[str, ...]:
    plugin = plugin_for(config)
    return plugin.host_tables if plugin and device.type == "cuda" else ()


def _on_host(values: Tensor, device: torch.device) -> Tensor:
    pinned = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values).view(torch.uint8)
    interface = {"shape": tuple(pinned.shape), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
    owner = SimpleNamespace(memory=pinned, __cuda_array_interface__=interface)  # the new tensor keeps it alive
    return torch.as_tensor(owner, device=device).view(values.dtype)
