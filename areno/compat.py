"""Every private or version-dependent call into torch, Triton, transformers and PEFT, each with its reason.

When a new release of one of them breaks areno, look here first: tests/test_compat.py holds each to what areno expects
of it. ruff refuses a private attribute anywhere else. The ops import this module, so it imports only torch at the top.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

# torch

# These walk nested tuples, mappings and transformers' outputs. torch has no public name for them.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# It sees each operator below autocast. torch's guide to extending it gives this name.
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode

# Each takes lists of tensors, and launches a few kernels in all. Adapters are hundreds of small matrices.
foreach_add_: Callable[..., None] = torch._foreach_add_
foreach_copy_: Callable[..., None] = torch._foreach_copy_
foreach_div_: Callable[..., None] = torch._foreach_div_
foreach_norm: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
foreach_zero_: Callable[..., None] = torch._foreach_zero_


def scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """(a · a_scales) (b · b_scales)ᵀ in bfloat16, from FP8 on a GPU. `F.scaled_mm` is a newer, separate path."""
    if _scales_by_row(a.device):
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16, use_fast_accum=True)
    one = a_scales.new_ones(())  # with one scale for a whole operand, the product is cuBLAS's
    product = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return product.mul_(a_scales).mul_(b_scales.T)


_IGNORES_STREAM_ON_ADA = torch.__version__ < "2.12"


def _scales_by_row(device: torch.device) -> bool:
    """Whether torch's kernel for a scale on each row is safe to call just now. Its builds for Windows lack it.

    On Ada, before torch 2.12, it clears its workspace on the default stream, whichever is current. On any other stream,
    such as that of a CUDA graph's capture, it can then hang (pytorch/pytorch#177651).
    """
    if _IGNORES_STREAM_ON_ADA and torch.cuda.get_device_capability(device) == (8, 9):
        return sys.platform != "win32" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    return sys.platform != "win32"


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step_on_device` takes it. The fused optimisers say so in this way to `torch.amp.GradScaler`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def step_on_device(optimizer: Any, *, divisor: Tensor, skip: Tensor) -> None:
    """A step whose kernel divides the gradients, and does nothing if `skip` is true. The host reads neither scalar.

    `GradScaler` passes them in the same two attributes, but it would go through all the gradients once more first.
    """
    optimizer.grad_scale, optimizer.found_inf = divisor, skip.float()
    optimizer.step()
    del optimizer.grad_scale, optimizer.found_inf


def offer_skip_on_device(optimizer: Any, offered: bool = True) -> None:
    """Has `can_skip_on_device` answer so for one of areno's optimisers, whose step then asks `divisor_and_skip`."""
    optimizer._step_supports_amp_scaling = offered


def divisor_and_skip(optimizer: Any, divisor: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
    """What `step_on_device` has passed, or in a plain step the given values."""
    return getattr(optimizer, "grad_scale", divisor), getattr(optimizer, "found_inf", skip)


def has_hooks(module: nn.Module) -> bool:
    """torch lets one add a hook, but not ask whether there is one."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def addresses(model: nn.Module) -> list[int]:
    """Of all its weights and buffers. `parameters()` and `buffers()` take several times as long, to name each."""
    own = (kind.values() for module in model.modules() for kind in (module._parameters, module._buffers))
    return [tensor.data_ptr() for tensors in own for tensor in tensors if tensor is not None]


def is_checkpointing() -> bool:
    """Whether activation checkpointing intercepts what autograd saves just now. There is no public way to ask."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def was_made_by(x: Tensor, function: Any) -> bool:
    """Whether `x` is an output of this `torch.autograd.Function`, whose class of graph nodes has no public name."""
    return isinstance(x.grad_fn, function._backward_cls)


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x` itself. Nothing public leads from a view back to it."""
    return x if x._base is None else x._base


def version_of(x: Tensor) -> int:
    """How often `x` was changed in place, by autograd's own count."""
    return x._version


FSDP_TAKES_INTEGERS = torch.__version__ >= "2.13"
"""FSDP2 was made for parameters of floats. This is the oldest version on which others have been tested."""


def abandon_pass(sharded: Any) -> None:
    """Makes FSDP ready for the next pass after one has raised. Older versions cannot."""
    if not hasattr(sharded, "reset_iter_state"):
        raise RuntimeError(f"FSDP cannot go on after an error in torch {torch.__version__}")
    sharded.reset_iter_state()


def ddp_without_buffers() -> dict[str, Any]:
    """The option that keeps DDP from broadcasting buffers in each pass. Later versions have renamed it."""
    renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


# Triton, which documents `kernel[grid](...)` and nothing of what lies behind it


def kernel_parameters(kernel: Any) -> dict[str, Any]:
    """The annotation of each parameter of a `triton.jit` kernel, in order."""
    return {name: kind for name, kind in kernel.fn.__annotations__.items() if name != "return"}


def compile_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """The binary that a launch with these arguments would run. Under `compiling_in`, it may be a future of that."""
    return kernel.warmup(*arguments, grid=grid, **options)


def compiling_in(pool: Executor) -> AbstractContextManager[Any]:
    """Inside, kernels compile in the pool's threads. An error is passed over, and comes again at the launch."""
    import triton

    return triton.AsyncCompileMode(pool, ignore_errors=True)


def launcher(binary: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """Launches a binary, given all arguments by position and tensors by address.

    Asking for it makes Triton load the binary and build its launcher, for which it runs a C compiler.
    """
    return (binary.result() if hasattr(binary, "result") else binary)[(*grid, 1, 1)[:3]]


# transformers

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")
"""The names that families and versions of transformers give the cache."""


def cache_argument(model: Any) -> str:
    """The one that this model's `generate` takes without a warning."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """A family's gated activation. Each of transformers' own ways to run experts calls this private method."""
    return experts._apply_gate(gate_up)


def attention_name(config: Any) -> str:
    """The key in transformers' registry of the attention function that a model calls, such as "sdpa"."""
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """The public `set_attn_implementation` would check every submodule's source code, on each call."""
    config._attn_implementation = name


class ConfigWithAttention:
    """Reads as `config` does, but names another attention function. A copy would miss later changes to `config`."""

    def __init__(self, config: Any, name: str) -> None:
        self.original, self._attn_implementation = config, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def checkpointing_switches(model: Any) -> tuple[Callable[..., None], Callable[[], None]]:
    """The methods that turn activation checkpointing on and off. Later versions have renamed both."""
    name = "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"
    return getattr(model, f"{name}_enable"), getattr(model, f"{name}_disable")


def checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that those methods have turned it on for, in order."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer) and x.gradient_checkpointing]


def checkpoint_with(layer: Any, function: Callable[..., Any] | None) -> None:
    """Has one of them run as `function(forward, *args)`, or plainly. The public switch takes no function of ours."""
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = function is not None, function


def checkpoints_in_forward(module: nn.Module) -> bool:
    """Later versions checkpoint in the class's `forward` instead of `__call__`, which a patched forward would skip."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer) and "__call__" not in vars(GradientCheckpointingLayer)


def through_checkpoint(layer: Any, forward: Callable[..., Any], *args: Any) -> Any:
    """What that `forward` does around a layer's own."""
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(forward, *args)
    return forward(*args)


def assigned_loss(model: Any) -> Callable[..., Tensor] | None:
    """What was assigned to `model.loss_function`, if anything. Reading that property warns of unknown loss types."""
    return getattr(model, "_loss_function", None)


def decodes_with_fixed_shapes(model: Any) -> bool:
    """Whether the model's class declares that it has no shapes that vary with the data."""
    return model._can_compile_fullgraph


def kept_in_float32(model: Any) -> tuple[str, ...]:
    """Parts of the names of the weights that the model's class loads in float32, whatever dtype is asked for."""
    return tuple(model._keep_in_fp32_modules_strict or ())


def loading_rules(model: Any, stored: list[str]) -> list[tuple[list[str], list[str], Any]]:
    """How `from_pretrained` would fill the model from tensors of these names. It offers that only for all at once.

    A rule has stored names, the model's names, and a function from the first tensors to the second, or None for a copy.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    state, prefix, transforms = model.state_dict(), model.base_model_prefix, get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, dict[str, Any]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            sources.setdefault(name, {})[key] = pattern

    def convert(name: str, converter: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(converter)
        for key, pattern in sources[name].items():
            converter.add_tensor(name, key, pattern, tensors[key])
        found = converter.convert(name, model=model, config=model.config)
        return {target: x[0] if isinstance(x, list) else x for target, x in found.items()}

    def rule(name: str, keys: dict[str, Any]) -> tuple[list[str], list[str], Any]:
        if (converter := by_pattern.get(next(iter(keys.values())))) is None:
            return list(keys)[:1], [name], None
        names = [name.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
        return list(keys), names, partial(convert, name, converter)

    return [rule(name, keys) for name, keys in sources.items()]


# PEFT and bitsandbytes


def peft_misreads_mlps(model_type: str) -> bool:
    """In some families, PEFT 0.21 takes the dense and shared MLPs, even by their paths, for the routed experts."""
    import peft

    families = ("deepseek_v3", "glm4_moe_lite", "qwen3_moe", "qwen3_next")
    return peft.__version__.startswith("0.21.") and model_type in families


def keep_four_bit_trainable(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks its weights in the first evaluation, for a product that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


@contextmanager
def dense_deepstack(stack: nn.Module) -> Iterator[None]:
    """Qwen3-VL's language model takes its deeper image features as [B, T, width], with zeros at the tokens of text.

    Its own method indexes by a mask, for which the host has to wait.
    """
    vars(stack)["_deepstack_process"] = lambda hidden, mask, features: hidden + features.to(hidden.dtype)
    try:
        yield
    finally:
        del vars(stack)["_deepstack_process"]
