import pytest
import torch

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
@pytest.mark.parametrize("lora", [{}, False])
def test_weights_and_optimizer_are_those_of_the_loaded_model(tmp_path, lora, optimizer):
    recipe = load_recipe(tiny.recipe(tmp_path, lora=lora, train={"optimizer": optimizer}))
    tokenizer = load_tokenizer(recipe)
    estimate = estimate_run(recipe, prepare(recipe, tokenizer).train)
    model = trainable_model(recipe, tokenizer, torch.float32, torch.device("cpu"))
    held = [tensor for tensor in GuardedOptimizer(model, recipe.train, torch.float32).state().values() if tensor.ndim]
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
