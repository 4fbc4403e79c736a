import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import areno
from areno.data import load_tokenizer, prepare
from areno.errors import InputError
from areno.models.adapters import add_lora
from areno.models.context import check_context
from areno.models.load import trainable_model
from areno.recipe import load_recipe
from areno.trainer.estimate import activation_bytes, estimate_run
from areno.trainer.optim import OPTIMIZERS
from areno.trainer.optim.guard import GuardedOptimizer
from tests import tiny


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("lora", "dtype"), [({}, "float32"), (False, "float32"), (False, "bfloat16")])
def test_weights_and_optimizer_are_those_of_the_loaded_model(tmp_path, lora, dtype, optimizer):
    recipe = load_recipe(
        tiny.recipe(tmp_path, model={"dtype": dtype}, lora=lora, train={"optimizer": optimizer, "storage": dtype})
    )
    tokenizer, dtype = load_tokenizer(recipe), getattr(torch, dtype)
    estimate = estimate_run(recipe, prepare(recipe, tokenizer).train)
    model = trainable_model(recipe, tokenizer, dtype, torch.device("cpu"), storage=dtype)
    held = [tensor for tensor in GuardedOptimizer(model, recipe.train, dtype).state().values() if tensor.ndim]
    held += [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert estimate.weights == sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    assert estimate.optimizer == sum(tensor.nbytes for tensor in held)


def test_activations_are_near_what_stock_autograd_saves():
    model = add_lora(tiny.model(hidden_size=128, intermediate_size=384, num_hidden_layers=4), rank=2)
    weights, saved = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _output = model(torch.zeros(1, 256, dtype=torch.long), use_cache=False)
    measured = sum(size for pointer, size in saved.items() if pointer not in weights)
    assert activation_bytes(model, 256, torch.float32, fused=False) == pytest.approx(measured, rel=0.25)


def test_rows_beyond_the_context_stop_a_model_with_learned_positions(caplog):
    recipe = load_recipe({"model": "any", "data": "any"})
    learned = tiny.model("gpt2", max_position_embeddings=64)
    check_context(learned, recipe, 64)
    with pytest.raises(InputError, match=r"65 tokens, but the model's context is 64\. Lower `data\.max_length` to 64"):
        check_context(learned, recipe, 65)
    check_context(tiny.model(max_position_embeddings=tiny.VOCABULARY), recipe, 400)
    assert "400 tokens, but the model's context is 320" in caplog.text


@pytest.fixture
def estimated_gib(tmp_path, monkeypatch):
    """For a step of `scripts/benchmark` on a large GPU."""
    shapes = runpy.run_path(Path(__file__).parents[2] / "scripts/benchmarks/shapes.py")["SHAPES"]
    pytest.importorskip("bitsandbytes")  # PEFT imports it, which must not happen beside the make-believe GPU

    def estimate(shape, rows, length, quantize="none", checkpointing="auto"):
        config, targets = shapes[shape]
        model = {"init": "random", "config": config, "dtype": "bfloat16", "quantize": quantize}
        lora, train = {"rank": 16, "targets": list(targets)}, {"batch_size": rows, "checkpointing": checkpointing}
        recipe = load_recipe(tiny.recipe(tmp_path, model=model, lora=lora, train=train))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H200")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=140e9))
        monkeypatch.setattr("areno.trainer.estimate.large_tables", lambda *_: {})
        return estimate_run(recipe, SimpleNamespace(token_counts=np.array([length]), longest=length)).fastest / 2**30

    return estimate


@pytest.mark.parametrize(
    ("shape", "rows", "measured"),
    [
        ("llama-1b", 4, 9.6),
        ("mamba2-370m", 4, 8.8),
        ("qwen3.5-0.8b", 4, 10.1),
        ("qwen3.5-4b", 2, 20.1),
        ("gemma4-e4b", 2, 27.3),
    ],
)
def test_the_estimate_is_near_the_peaks_measured_on_a_gpu(shape, rows, measured, estimated_gib):
    assert estimated_gib(shape, rows, 2048) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "length", "checkpointing", "measured"),
    [
        ("qwen3-30b-a3b", 2048, True, 17.0),
        ("qwen3.5-35b-a3b", 2048, True, 19.7),
        ("llama-8b", 32768, True, 17.0),
        ("llama-8b", 32768, "offload", 9.5),
        ("llama-8b", 98304, "offload", 13.2),
        ("qwen3.5-4b", 131072, "offload", 15.8),
    ],
)
def test_the_estimate_is_a_little_above_the_peaks_in_4_bits(shape, length, checkpointing, measured, estimated_gib):
    assert measured <= estimated_gib(shape, 1, length, "nf4", checkpointing) <= 1.15 * measured


@pytest.mark.skipif(torch.cuda.is_available(), reason="limits the host's memory")
@pytest.mark.parametrize(
    ("gigabytes", "remedy"),
    [
        (9, "With `model.dtype: bfloat16` and `train.storage: bfloat16` it would take"),
        (5, "With `lora: true` it would take"),
        (2, "With `lora: true` and `model.quantize: nf4` it would take"),
        (0.2, "It takes a smaller model"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_loads(gigabytes, remedy, tmp_path, monkeypatch):
    """0.67 billion weights, which take 16 bytes each to train in float32."""
    config = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 3, "head_dim": 896}
    recipe = tiny.recipe(tmp_path, model={"config": config, "init": "random"}, lora=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gigabytes * 1e9))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr("areno.trainer.assemble.trainable_model", None)
    with pytest.raises(InputError, match=rf"needs 10.8 GB .* has {gigabytes:.1f} GB free. {remedy}"):
        areno.train(recipe)
