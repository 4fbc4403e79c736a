"""One training setup, as each contender builds it: random weights at a published shape, bf16, LoRA of rank 16."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.shapes import MLP, SHAPES, TINY

TOKENIZER = os.environ.get("BENCHMARK_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
RANK, ALPHA = 16, 32

RECIPES: dict[str, dict[str, Any]] = {
    "areno": {},
    "areno-fp8": {"model.quantize": "fp8"},
    "areno-nf4": {"model.quantize": "nf4"},
    "areno-offload": {"train.checkpointing": "offload"},
    "areno-unrepeatable": {"train.checkpointing": "offload", "engine.repeatable": False},
    "areno-graphs": {"engine.cuda_graphs": True},
    "areno-streams": {"model.hyper_connections": 4},
}
"""The contenders that are `areno.train`, and what each changes in the recipe."""


@dataclass(kw_only=True)
class Setup:
    shape: str
    rows: int
    """In a step."""
    length: int = 2048
    layers: int | None = None
    """Fewer than the shape has."""
    lora: bool = True
    experts: bool = False
    """Whether LoRA also adapts the routed experts."""
    nf4: bool = False
    mxfp4: bool = False
    """Whether the random weights are written to a folder as gpt-oss is published, and loaded from there."""
    checkpointing: bool = False
    """Without it, areno's planner chooses."""
    cap_gb: float | None = None
    checkpoint: str | None = None
    """A folder or hub id to load, in place of random weights."""
    saved: bool = False
    """Whether the random weights are written to a folder first, outside the cap, and loaded as a checkpoint."""
    warm: int = 3
    timed: int = 10
    profiled: int = 1
    recipe: dict[str, Any] = field(default_factory=dict)
    """Changes to areno's recipe, by dotted key."""
    saving_s: float = field(default=0, init=False)
    """The time that it took to write that folder, which is no part of a start."""

    @classmethod
    def of(cls, contender: str, options: dict[str, Any]) -> "Setup":
        recipe = {key: value for key, value in options.items() if "." in key}
        setup = cls(**{key: value for key, value in options.items() if key not in recipe}, recipe=recipe)
        if not setup.checkpoint and (
            setup.saved or setup.mxfp4 or contender == "unsloth" or (setup.nf4 and contender not in RECIPES)
        ):
            setup._save()
        if setup.cap_gb:
            bench.cap_memory(setup.cap_gb)
        return setup

    def _save(self) -> None:
        start, self.checkpoint = bench.age(), str(bench.scratch / "model")
        if self.mxfp4:
            save_in_mxfp4(self.random_model("meta"), Path(self.checkpoint))
        else:
            self.random_model().save_pretrained(self.checkpoint)
        tokenizer().save_pretrained(self.checkpoint)
        bench.forget_memory()
        self.saving_s = bench.age() - start

    @property
    def config(self) -> dict[str, Any]:
        config = dict(SHAPES[self.shape].config)
        if self.layers and (shared := config.get("num_kv_shared_layers")):
            config["num_kv_shared_layers"] = shared * self.layers // config["num_hidden_layers"]
        config["num_hidden_layers"] = self.layers or config["num_hidden_layers"]
        if bench.tiny:
            sizes = TINY | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer()))
            config = {key: sizes.get(key, value) for key, value in config.items()}
        return config

    @property
    def targets(self) -> list[str]:
        return list(SHAPES[self.shape].targets)

    def random_model(self, device: torch.device | str = bench.DEVICE) -> Any:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**self.config), dtype=bench.DTYPE)

    def measure(self, loop: bench.Loop) -> Figures:
        figures = bench.measure(loop, self.warm, self.timed, self.profiled)
        peak = {"Peak GiB": f"{bench.peak_bytes() / 2**30:.1f}"} if bench.ON_GPU else {}
        return figures | peak | {"First step s": round(figures["_first_step"] - self.saving_s)}


def save_in_mxfp4(model: Any, folder: Path) -> None:
    """Random weights for a model on the meta device. Those of one shape are the same, so that the host holds few."""

    @cache
    def codes(shape: tuple[int, ...], low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=bench.DEVICE).cpu()

    @cache
    def values(shape: tuple[int, ...], mean: int) -> torch.Tensor:
        return torch.empty(shape, dtype=bench.DTYPE, device=bench.DEVICE).normal_(mean, 0.02).cpu()

    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
            tensors |= {f"{name}_blocks": codes((*blocks, 16), 0, 256), f"{name}_scales": codes(blocks, 119, 121)}
        else:
            tensors[name] = values(weight.shape, mean=1 if name.endswith("norm.weight") else 0)
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@cache
def tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(TOKENIZER)


def train_areno(
    contender: str, setup: Setup, changes: dict[str, Any], on_step: Callable[[Any], None], **arguments: Any
) -> Any:
    """The real `areno.train`, with the setup's recipe and `changes` to it. `on_step` gets the record of each step."""
    import areno

    run = bench.scratch / "run"
    random = {"name": TOKENIZER, "init": "random", "config": setup.config}
    recipe = {
        "model": {"name": setup.checkpoint} if setup.checkpoint else random,
        "lora": setup.lora and {"rank": RANK, "alpha": ALPHA, "targets": setup.targets, "experts": setup.experts},
        "output": str(run),
    }
    usual = {
        "model.quantize": "nf4" if setup.nf4 else "none", "data.max_length": setup.length,
        "train.batch_size": setup.rows, "train.checkpointing": setup.checkpointing or "auto",
        "train.steps": 1000, "train.shuffle": False, "train.samples": 0, "train.save_every": 0, "train.eval_every": 0,
    }  # fmt: skip
    for key, value in (usual | changes | RECIPES.get(contender, {}) | setup.recipe).items():
        *sections, name = key.split(".")
        reduce(lambda mapping, section: mapping.setdefault(section, {}), sections, recipe)[name] = value

    def listen(record: dict[str, Any]) -> None:
        if "lr" not in record:  # an evaluation
            return
        if record["step"] == 1:
            bench.notes.extend(_plan(json.loads((run / "run.json").read_text())))
        if "skipped" in record:
            bench.notes.append(f"step {record['step']} was skipped")
        on_step(record)

    return areno.train(recipe, callbacks=[listen], **arguments)


def _plan(run: dict[str, Any]) -> list[str]:
    """The planner looks at the free memory, so a row says what it chose."""
    plan, unfused = run["plan"], len(run["patch"]["skipped"])
    notes = [
        _trained(run["trainable_parameters"]),
        f"{'packed' if plan['packing'] else 'padded'} by {plan['micro_batch_tokens']}",
        plan["cuda_graphs"] and "CUDA graphs",
        plan["checkpointing"] and ("offloaded" if plan["checkpointing"] == "offload" else "checkpointed"),
        unfused and f"{unfused} modules unfused",
    ]
    return list(filter(None, notes))


def _trained(count: int) -> str:
    return f"trains {count / 1e6:.1f}M"


def peer_model(contender: str, setup: Setup) -> Any:
    """Unsloth's; or transformers and PEFT's, with what the words of the name add: liger, compile, patch, fla, ..."""
    model = _unsloth(setup) if contender == "unsloth" else _transformers(contender.split("-"), setup)
    note_trained(model)
    bench.forget_memory()
    return model.train()


def note_trained(model: Any) -> None:
    bench.notes.append(_trained(sum(weight.numel() for weight in model.parameters() if weight.requires_grad)))


def _unsloth(setup: Setup) -> Any:
    from unsloth import FastLanguageModel

    bench.wants("flash_attn")
    # Its own checkpoints go to the host, which is slower than the plain ones unless the row is long.
    shared = {"use_gradient_checkpointing": setup.checkpointing and ("unsloth" if setup.length > 2048 else True)}
    model, _ = FastLanguageModel.from_pretrained(
        setup.checkpoint, max_seq_length=setup.length, dtype=bench.DTYPE, load_in_4bit=setup.nf4,
        full_finetuning=not setup.lora, **shared,
    )  # fmt: skip
    if not setup.lora:
        return model
    targets = [*setup.targets, *(MLP if setup.experts else ())]  # which is how it is told to adapt the experts
    return FastLanguageModel.get_peft_model(model, r=RANK, lora_alpha=ALPHA, target_modules=targets, **shared)


def _transformers(words: list[str], setup: Setup) -> Any:
    from peft import LoraConfig, get_peft_model

    if "mamba_ssm" in words:
        _ready_mamba_ssm()
    base = model = _load(setup) if setup.checkpoint else setup.random_model()
    if "liger" in words:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        # Beside compiled layers, Liger does best with its loss alone.
        layers = dict.fromkeys(("rope", "rms_norm", "swiglu"), False) if "compile" in words else {}
        _apply_liger_kernel_to_instance(base, **layers)
    if setup.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if setup.lora:
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if setup.experts else None
        lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=setup.targets, target_parameters=experts)
        model = get_peft_model(base, lora)
    if "patch" in words:
        import areno

        if unfused := len(areno.patch(model).skipped):
            bench.notes.append(f"{unfused} modules unfused")
    if "compile" in words:
        for layer in base.base_model.layers:
            layer.compile(disable=bench.tiny)
    return model


def _load(setup: Setup) -> Any:
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": bench.DTYPE}
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if setup.nf4 else {}
    return AutoModelForCausalLM.from_pretrained(
        setup.checkpoint, dtype=bench.DTYPE, device_map={"": bench.DEVICE}, **options
    )


def _ready_mamba_ssm() -> None:
    from mamba_ssm.ops.triton import ssd_combined

    if not bench.wants("causal_conv1d"):  # transformers would still take the fused mixer, which needs it
        del ssd_combined.mamba_split_conv1d_scan_combined
