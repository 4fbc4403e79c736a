"""What holds of the sampler on both of its paths."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TopPLogitsWarper

import areno
from areno.inference.generation import generate

PROMPTS = [[3, 4], [5, 6, 7, 8, 9], [1], [9, 2, 2]]


@pytest.fixture(params=["decoder", "stock"])
def model(request, device):
    """Only a patched model takes areno's own decoder."""
    config = LlamaConfig(
        vocab_size=12,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model = LlamaForCausalLM(config).to(device)
    if request.param == "decoder":
        areno.patch(model)
    return model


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
