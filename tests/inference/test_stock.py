"""Sampling through transformers' `generate`, as a model that is not patched does."""

import pytest
import torch
from transformers.cache_utils import Cache, StaticLayer

from areno.inference import stock
from areno.inference.generation import generate
from areno.inference.static_cache import static_cache
from areno.models.conformance import tiny_model
from tests import tiny

pytestmark = pytest.mark.newest_transformers

PROMPTS = [[3, 4], [5, 6, 7, 8, 9], [1], [9, 2, 2]]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 4, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("mixtral", {"output_router_logits": True}),
    ],
)
@pytest.mark.filterwarnings("error::FutureWarning:areno")
def test_the_static_cache_and_cuda_graphs_change_no_token(device, monkeypatch, model_type, config):
    model = tiny.model(model_type, **config).to(device)
    options = {"stop_ids": {0}, "max_new_tokens": 12, "temperature": 0.5}
    expected = generate(model, PROMPTS, cuda_graphs=False, **options)
    if device.type == "cpu":  # which then takes the static cache, but replays nothing
        monkeypatch.setattr(stock, "can_replay", lambda model: True)
    caches = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: caches.extend(filter(is_cache, kwargs.values())), with_kwargs=True
    )
    assert generate(model, PROMPTS, **options) == expected
    assert {type(layer) for cache in caches for layer in cache.layers} == {StaticLayer}


def is_cache(value):
    return isinstance(value, Cache)


@pytest.mark.parametrize(("model_type", "replays"), [("llama", True), ("mistral", True), ("bamba", False)])
def test_only_a_model_on_a_gpu_without_a_recurrent_state_is_replayed(monkeypatch, model_type, replays):
    model = tiny_model(model_type).cpu()
    assert not stock.can_replay(model)
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    assert stock.can_replay(model) == replays


@pytest.mark.parametrize("model_type", ["deepseek_v4", "falcon_h1", "bamba", "qwen3_next"])
def test_other_prompts_in_the_batch_change_no_token(model_type):
    model, options = tiny_model(model_type), {"stop_ids": (), "max_new_tokens": 4}
    prompts = [list(range(3, 3 + length)) for length in (6, 11, 6)]
    assert generate(model, prompts, **options) == generate(model, prompts, batch_size=1, **options)


def test_the_static_cache_takes_keys_and_values_of_two_dtypes():
    cache, values = static_cache(tiny.model(), 4), torch.randn(1, 1, 3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        _, held = cache.update(values.bfloat16(), values, 0)
    assert torch.equal(held[:, :, :3], values.bfloat16())


def test_each_prompt_has_its_own_limit_and_tokens_are_shown_as_they_come():
    model, shown = tiny.model(), []
    whole = generate(model, PROMPTS, stop_ids=(), max_new_tokens=4)
    cut = generate(model, PROMPTS, stop_ids=(), max_new_tokens=[1, 4, 2, 3])
    assert [own.ids for own in cut] == [own.ids[:limit] for own, limit in zip(whole, [1, 4, 2, 3], strict=True)]
    generate(model, PROMPTS[:1], stop_ids=(), max_new_tokens=4, show=shown.append)
    assert shown == whole[0].ids
