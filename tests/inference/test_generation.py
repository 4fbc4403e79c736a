import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TopPLogitsWarper
from transformers.cache_utils import Cache, StaticLayer

from areno.inference import stock
from areno.inference.generation import generate
from areno.inference.static_cache import static_cache
from areno.models.conformance import tiny_model
from tests import tiny

PROMPTS = [[3, 4], [5, 6, 7, 8, 9], [1], [9, 2, 2]]


@pytest.fixture
def model(device):
    config = LlamaConfig(
        vocab_size=12,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    return LlamaForCausalLM(config).to(device)


def next_logits(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0, -1].detach()


def test_greedy_completions_equal_one_prompt_at_a_time_without_a_cache(model):
    model.generation_config.update(repetition_penalty=5.0, do_sample=True, top_k=2)
    stop = int(next_logits(model, PROMPTS[1]).argmax())
    completions = generate(model, PROMPTS, stop_ids={stop}, max_new_tokens=5, batch_size=3)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = []
        while len(expected) < 5 and stop not in expected:
            expected.append(int(next_logits(model, prompt + expected).argmax()))
        assert (completion.ids, completion.truncated) == (expected, stop not in expected)
    assert {completion.truncated for completion in completions} == {True, False}
    assert model.training and model.generation_config.repetition_penalty == 5.0


@pytest.mark.parametrize("top_p", [1.0, 0.7, 1e-6])
def test_samples_follow_the_tempered_distribution(model, top_p):
    model.generation_config.update(do_sample=True, top_k=2)
    options = {"stop_ids": (), "max_new_tokens": 1, "temperature": 1.7, "top_p": top_p, "batch_size": 4000}
    completions = generate(model, [[3, 4]] * 4000, **options)
    frequencies = torch.tensor([completion.ids[0] for completion in completions]).bincount(minlength=12) / 4000
    expected = TopPLogitsWarper(top_p)(None, next_logits(model, [3, 4]).cpu()[None] / 1.7)[0].softmax(-1)
    assert ((frequencies - expected).abs() <= 4 * (expected * (1 - expected) / 4000).sqrt()).all()


@pytest.mark.parametrize(("temperature", "top_p"), [(0.0, 1.0), (1.7, 1.0), (0.8, 0.7)])
def test_log_probabilities_are_those_of_the_whole_tempered_distribution(model, temperature, top_p):
    completions = generate(model, PROMPTS, stop_ids={0, 5}, max_new_tokens=6, temperature=temperature, top_p=top_p)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = [
            (next_logits(model, prompt + completion.ids[:at]) / (temperature or 1)).log_softmax(-1)[token].item()
            for at, token in enumerate(completion.ids)
        ]
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_sample_depends_on_its_seed_alone(model):
    def sample(prompts, seeds, batch_size):
        options = {"stop_ids": {0}, "max_new_tokens": 8, "temperature": 1.0}
        return generate(model, prompts, seeds=seeds, batch_size=batch_size, **options)

    state = torch.get_rng_state()
    together = sample(PROMPTS, [10, 11, 12, 13], 4)
    assert sample(PROMPTS[::-1], [13, 12, 11, 10], 1) == together[::-1]
    assert sample(PROMPTS, [20, 21, 22, 23], 4) != together
    assert torch.equal(state, torch.get_rng_state())


def test_a_batch_that_does_not_fit_is_halved(model):
    expected = generate(model, PROMPTS, stop_ids={0}, max_new_tokens=3, temperature=1.0)

    def two_at_most(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(two_at_most)
    assert generate(model, PROMPTS, stop_ids={0}, max_new_tokens=3, temperature=1.0) == expected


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
