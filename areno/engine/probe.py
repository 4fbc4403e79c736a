"""Runs a role beside the forward that it would replace, on the user's own model, and compares outputs and gradients."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from areno.compat import tree_leaves
from areno.engine.blocks import recording_blocks
from areno.engine.choices import SameChoices
from areno.layers.role import Role, stock
from areno.notices import logging_from

TOKENS = 24
PARAMETERS = 16
"""Gradients are compared for this many of a module's parameters at most, the last ones: a whole model has too many."""
FLOOR = 0.02
"""Of the largest parameter's gradient. A smaller one is judged as if it had that size: it may be all rounding."""
SCORES_FLOOR = 0.2
"""The same for queries and keys. Where tokens are much alike, as under large biases, their gradients are what is left
of sums that cancel, and any flash attention rounds those sums. An eager one does not."""

Call = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, where `train()` would give all the same."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            object.__setattr__(module, "training", False)  # torch's own takes milliseconds for a model with adapters
        yield
    finally:
        for module, training in modes.items():
            object.__setattr__(module, "training", training)


@contextmanager
def quietly(model: Any) -> Iterator[None]:
    """No dropout, no checkpointing and no trace in the random state, with gradients on, in the weights' precision."""
    device, dtype = model.get_input_embeddings().weight.device, precision(model)
    with (
        evaluation_mode(model),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False),
        # It would advise installing kernels for the stock mixers, which only the probe runs.
        logging_from(logging.ERROR, "transformers.integrations.hub_kernels"),
    ):
        yield


def precision(model: nn.Module) -> torch.dtype:
    """The narrowest dtype that the model computes in."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)


def tolerance_for(model: nn.Module, *computed_in: torch.dtype) -> float:
    """The relative error that rounding alone can cause, TF32's included. A wrong formula is off by far more."""
    by_dtype = {torch.float8_e4m3fn: 0.3, torch.bfloat16: 0.1, torch.float16: 0.02}
    return max(by_dtype.get(dtype, 5e-3) for dtype in {*computed_in, *(weight.dtype for weight in model.parameters())})


def some_tokens(model: Any, count: int) -> Tensor:
    """[1, count], the same every time. The low ids are the common tokens, whose embeddings have been trained."""
    ids = torch.randint(min(model.config.get_text_config().vocab_size, 4096), (1, count), generator=_seeded())
    return ids.to(model.get_input_embeddings().weight.device)


def record_calls(model: Any, modules: list[nn.Module]) -> dict[nn.Module, Call]:
    """The arguments that each module gets when the model reads one short document."""
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, (args, dict(kwargs)))

    ids = some_tokens(model, TOKENS)
    inputs = {"input_ids": ids, "position_ids": torch.arange(TOKENS, device=ids.device)[None], "use_cache": False}
    with ExitStack() as hooks, torch.no_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        model(**inputs)
    if model.get_output_embeddings() is not None:
        calls[model] = ((), {**inputs, "labels": ids})
    return calls


def mismatch(module: nn.Module, role: Role, call: Call, tolerance: float, idle: set[Any]) -> str | None:
    """How the role departs from the module's own forward, if it does. Text never reaches the weights in `idle`."""
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad and p not in idle}
    parameters = dict(list(parameters.items())[-PARAMETERS:])
    module.training = "labels" in call[1]  # the fused loss is for training only; the children stay free of dropout
    try:
        choices = SameChoices()
        expected = _results(module, stock(module), call, parameters, choices, {})
        actual = _results(module, partial(role.forward, module), call, parameters, choices, expected)
    except (AttributeError, TypeError, KeyError) as error:  # any other error, such as a kernel's, is not ours to hide
        return f"it is not built as the plugin expects: {type(error).__name__}: {error}"
    finally:
        module.training = False
    largest = max([float(x.float().norm()) for name, x in expected.items() if name in parameters], default=0)
    floors = {name: largest * (SCORES_FLOOR if re.search(r"\b[qk]_proj\b", name) else FLOOR) for name in parameters}
    for name, truth in expected.items():
        if name not in actual or actual[name].shape != truth.shape:
            return f"the probe found {name} missing or of another shape"
        size = max(float(truth.float().norm()), floors.get(name, 0), 1e-20)
        gap = float((actual[name].float() - truth.float()).norm()) / size
        if not gap <= tolerance and truth.isfinite().all():
            what = f"the gradient of {name}" if name in parameters else name
            return f"the probe found {what} {gap:.1%} off the original's"
    return None


def _results(
    module: nn.Module, forward: Callable[..., Any], call: Call, parameters: Mapping[str, Tensor],
    choices: SameChoices, lead: dict[str, Tensor],
) -> dict[str, Tensor]:  # fmt: skip
    """The outputs, and the gradients of the hidden states and the parameters, by name.

    In a stack of layers those of each block are among them, and each block starts from what the `lead` has.
    """
    results: dict[str, Tensor] = {}
    args = tuple(map(_leaf, call[0]))
    kwargs = {name: _leaf(x) for name, x in call[1].items()}
    inputs = {f"the gradient of input {i}": x for i, x in enumerate(tree_leaves((args, kwargs))) if _has_grad(x)}
    with choices, recording_blocks(module, results, lead):
        returned = forward(*args, **kwargs)
    if isinstance(returned, Mapping):  # a whole model: its loss, or its last hidden states
        returned = next(iter(returned.values()))
    tensors = [y for y in tree_leaves(returned) if isinstance(y, Tensor)]
    results |= {f"output {i}": y.detach() for i, y in enumerate(tensors)}
    if outputs := [y for y in tensors if y.requires_grad]:
        upstream = [torch.randn(y.shape, generator=_seeded()).to(y) for y in outputs]
        if wanted := {**inputs, **parameters}:
            gradients = torch.autograd.grad(outputs, list(wanted.values()), upstream, allow_unused=True)
            results |= {
                name: gradient for name, gradient in zip(wanted, gradients, strict=True) if gradient is not None
            }
    return results


def _leaf(x: Any) -> Any:
    """Hidden states take a gradient. Masks, and the rotary tables in their tuple, do not."""
    hidden = isinstance(x, Tensor) and x.is_floating_point() and not (x.ndim == 4 and x.shape[1] == 1)
    return x.detach().requires_grad_() if hidden else x


def _has_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
