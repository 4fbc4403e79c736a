"""A training step on whole rows of random tokens, all of them trained, with fused AdamW.

areno's rows are `areno.train`, which also packs the rows and clips the gradient. `patch` and the peers run in a plain
PyTorch loop, which spares them a trainer's overhead.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.models import RECIPES, Setup, peer_model, tokenizer, train_areno

WRITERS = ("o_proj", "out_proj", "down_proj")
"""The projections that share no input with a sibling."""
WIDEST_HEAD = 256
"""For which PyTorch has a fast attention kernel."""


def step(contender: str, method: dict[str, Any] | None = None, **options: Any) -> Figures:
    setup = Setup.of(contender, options)
    if contender == "floor":
        return bench.measure(bench.repeating(floor(setup)), setup.warm, setup.timed, setup.profiled)
    ids = torch.randint(20, len(tokenizer()), (setup.rows, setup.length))
    if contender in RECIPES:
        rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
        changes = {"data.eval": 0, "train.lr": 1e-5} | (method or {})
        return setup.measure(lambda tick: train_areno(contender, setup, changes, tick, train_data=rows))
    return setup.measure(bench.repeating(plain_step(peer_model(contender, setup), ids, labels=ids)))


def distill(contender: str, teacher: str, **options: Any) -> Figures:
    """Beside the step stand its two parts: `sft` is the student's step alone, and `teacher` that one's forward pass."""
    import areno

    if contender == "sft":
        return step("areno", **options)
    if contender == "areno":
        folder = Setup.of(contender, options | {"shape": teacher, "saved": True}).checkpoint
        return step(contender, {"method": "distill", "distill.teacher": folder}, **options)
    setup = Setup.of(contender, options | {"shape": teacher})
    model = setup.random_model().requires_grad_(False)
    areno.patch(model)
    ids = torch.randint(20, len(tokenizer()), (setup.rows, setup.length), device=bench.DEVICE)
    return setup.measure(bench.repeating(lambda: model(input_ids=ids, labels=ids, use_cache=False)))


def plain_step(model: Any, ids: torch.Tensor, labels: torch.Tensor) -> Callable[[], None]:
    ids, labels = ids.to(bench.DEVICE), labels.to(bench.DEVICE)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def step() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=bench.ON_GPU):
            loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def floor(setup: Setup) -> Callable[[], None]:
    """Only the work that every contender must do in bf16: the weights' matrix products, and softmax attention.

    Each is given its most favourable form. Adapters, norms, the loss, and the scans of recurrent layers are left out.
    """
    model = setup.random_model("meta")
    products = [
        (
            count,
            bench.draw(tokens, inputs),
            bench.draw(outputs, inputs, std=0.02),
            bench.draw(tokens, outputs, std=1e-3),
        )
        for (tokens, inputs, outputs), count in _products(model, setup.rows * setup.length).items()
    ]
    attentions = [
        (count, [bench.draw(rows, n, length, dim).requires_grad_() for n in (heads, kv_heads, kv_heads)])
        for (rows, length, heads, kv_heads, dim), count in _attentions(model, setup.rows, setup.length).items()
    ]

    def step() -> None:
        for count, x, weight, dy in products:
            for _ in range(count):
                torch.mm(x, weight.T)
                torch.mm(dy, weight)
                if not setup.lora:
                    torch.mm(dy.T, x)
        for count, qkv in attentions:
            for _ in range(count):
                out = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
                torch.autograd.grad(out, qkv, out)

    return step


def _products(model: Any, tokens: int) -> Counter[tuple[int, int, int]]:
    """By (tokens, inputs, outputs). Siblings that read one input are one product, and so are a layer's experts."""
    products: Counter[tuple[int, int, int]] = Counter()
    for path, module in model.named_modules():
        joined: Counter[tuple[int, str | None]] = Counter()
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                joined[child.in_features, name if name in WRITERS else None] += child.out_features
        products.update((tokens, inputs, outputs) for (inputs, _), outputs in joined.items())
        if path.endswith(".experts"):
            routed = tokens * model.config.num_experts_per_tok
            products.update((routed, *weight.shape[1:]) for weight in (module.gate_up_proj, module.down_proj))
    return products


def _attentions(model: Any, rows: int, length: int) -> Counter[tuple[int, ...]]:
    """By (rows, length, heads, key heads, head size), as whole causal rows that take no more arithmetic than the layer.

    A sliding window becomes separate rows of the window's length, and a head too wide becomes several narrower ones.
    """
    attentions: Counter[tuple[int, ...]] = Counter()
    for module in model.modules():
        if hasattr(module, "q_proj"):
            span = min(getattr(module, "sliding_window", None) or length, length)
            dim = min(module.head_dim, WIDEST_HEAD)
            heads = module.o_proj.in_features // dim
            attentions[rows * (length // span), span, heads, heads // module.num_key_value_groups, dim] += 1
    return attentions
