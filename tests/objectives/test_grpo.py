import copy
import logging
import re
from statistics import fmean

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

import areno
from areno.errors import InputError
from areno.inference.generation import Sampler
from tests import tiny
from tests.objectives import runs


@pytest.fixture
def sampled(monkeypatch):
    """The (prompts, completions) of each call of `generate`. Every eighth token stops a completion."""
    calls, complete = [], Sampler.complete

    def spy(sampler, prompts, **options):
        if not options.get("temperature"):  # the report's greedy answers
            return complete(sampler, prompts, **options)
        calls.append((prompts, complete(sampler, prompts, **options | {"stop_ids": range(0, tiny.VOCABULARY, 8)})))
        return calls[-1][1]

    monkeypatch.setattr(Sampler, "complete", spy)
    return calls


def vowels(completion):
    return sum(letter in "aeiou" for letter in completion.text(tiny.tokenizer()))


def train_by_the_book(model, steps, *, lr, temperature=1.0, kl=0.0, iterations=1, clip=0.2, truncated="keep"):
    """GRPO on stock transformers in float64, one completion at a time. Gives the count of clipped tokens."""

    def logprobs(model, prompt, completion):
        ids = torch.tensor([prompt + completion.ids])
        logits = model(ids).logits[0, len(prompt) - 1 : -1] / temperature
        return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])

    reference = copy.deepcopy(model.double())
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=lr)
    clipped = 0
    for prompts, completions in steps:
        rewards = torch.tensor([vowels(completion) for completion in completions], dtype=torch.float64).view(-1, 4)
        spread = rewards.std(1, keepdim=True).expand(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (spread + 1e-4)
        used = [
            (prompt, completion, advantage, logprobs(model, prompt, completion).detach())
            for prompt, completion, advantage, varies in zip(
                prompts, completions, advantages.flatten(), spread.flatten() > 0, strict=True
            )
            if varies and (truncated == "keep" or not completion.truncated)
        ]
        for _ in range(iterations):
            losses = []
            for prompt, completion, advantage, old in used:
                new = logprobs(model, prompt, completion)
                ratio, to_reference = (new - old).exp(), (logprobs(reference, prompt, completion).detach() - new).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                losses.append(kl * ratio * (to_reference - to_reference.log() - 1) - gain)
                clipped += int((gain < ratio * advantage).sum())
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            optimizer.step()
    return clipped


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (True, {}),
        (True, {"kl": 0.5, "iterations": 2, "temperature": 0.7, "clip": 0.05}),
        (False, {"kl": 0.5, "truncated": "skip"}),
    ],
    ids=["plain", "kl-iterations-temperature", "all-weights"],
)
def test_training_follows_the_formula(tmp_path, sampled, lora, settings):
    adapter = runs.trained_adapter(tmp_path) if lora else None
    sections = {"model": {"adapter": str(adapter)}} if lora else {"lora": False}
    train = runs.SGD | {"steps": 2, "lr": 0.1, "micro_batch_tokens": 100}
    run = areno.train(runs.grpo_recipe(tmp_path, grpo=settings, train=train, data={"eval": None}, **sections))

    model = runs.stock_model(tmp_path / "model", adapter)
    clipped = train_by_the_book(model, sampled, lr=0.1, **settings)
    expected = get_peft_model_state_dict(model) if lora else model.state_dict()
    start = load_file(adapter / "adapter_model.safetensors" if lora else tmp_path / "model" / "model.safetensors")
    runs.assert_same_weights(runs.weights(run), expected, start)

    assert bool(clipped) == any(tiny.metrics(run, "clipped")) == ("iterations" in settings)
    assert tiny.metrics(run, "reward") == [fmean(map(vowels, completions)) for _, completions in sampled]
    assert max(tiny.metrics(run, "sampler_gap")) < 1e-5
    truncated = [fmean(completion.truncated for completion in completions) for _, completions in sampled]
    assert tiny.metrics(run, "truncated") == truncated and 0 < min(truncated) <= max(truncated) < 1
    if settings.get("kl") and "iterations" not in settings:
        first, second = tiny.metrics(run, "kl")
        assert abs(first) < 1e-9 and second > 1e-4


def test_entropy_is_that_of_the_tempered_policy_and_top_p_reaches_the_sampler(tmp_path, sampled):
    settings = {"temperature": 0.5, "top_p": 0.3, "loss": "dr_grpo", "scale_rewards": False}
    run = areno.train(runs.grpo_recipe(tmp_path, grpo=settings, train={"steps": 1}, data={"eval": None}))
    model, entropies, losses = runs.stock_model(tmp_path / "model"), [], []
    ((prompts, completions),) = sampled
    for start in range(0, len(prompts), 4):
        group = completions[start : start + 4]
        for completion in group if len(set(map(vowels, group))) > 1 else ():
            logits = model(torch.tensor([prompts[start] + completion.ids])).logits[0, len(prompts[start]) - 1 : -1]
            policy = torch.distributions.Categorical(logits=logits / 0.5)
            likelier = policy.probs > policy.probs.gather(1, torch.tensor(completion.ids)[:, None])
            assert (policy.probs * likelier).sum(1).max() < 0.3
            entropies += policy.entropy().tolist()
            losses.append((fmean(map(vowels, group)) - vowels(completion)) * len(completion.ids) / 6)
    assert tiny.metrics(run, "entropy") == pytest.approx([fmean(entropies)], abs=1e-4)
    assert tiny.metrics(run, "loss") == pytest.approx([fmean(losses)], abs=1e-4)


def test_the_head_adds_nothing_to_the_gap_in_bfloat16(tmp_path):
    """The layers write nothing to the stream, so the sampler and the trainer have the same hidden states."""
    recipe = runs.grpo_recipe(tmp_path, model={"dtype": "bfloat16"}, train={"steps": 1}, data={"eval": None})
    model = runs.stock_model(tmp_path / "model").requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path / "model")
    assert max(tiny.metrics(areno.train(recipe), "sampler_gap")) < 1e-5


def test_the_reward_rises(tmp_path):
    run = areno.train(runs.grpo_recipe(tmp_path, lora=False, train={"steps": 12}, grpo={"group_size": 8}))
    before, after = tiny.metrics(run, "eval_reward")
    assert after > 2 * before
    best, worst = tiny.metrics(run, "completions")[0]
    assert best["reward"] == sum(letter in "aeiou" for letter in best["text"]) > worst["reward"]


def test_groups_without_variance_are_counted_and_change_nothing(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "areno"):
        run = areno.train(runs.grpo_recipe(tmp_path, "constant", lora=False, train={"steps": 2, "weight_decay": 0.1}))
    assert tiny.metrics(run, "flat_groups") == [1, 1]
    assert "in 4 of 4 groups all completions got the same reward" in caplog.text
    start = load_file(tmp_path / "model" / "model.safetensors")
    assert all(torch.equal(weight, start[name]) for name, weight in runs.weights(run).items())


def test_a_reward_that_is_not_a_number_names_the_row(tmp_path):
    with pytest.raises(InputError, match=r"train\.jsonl:3: the reward .*broken returned nan"):
        areno.train(runs.grpo_recipe(tmp_path, "broken"))


def test_rows_without_the_answer_are_refused_before_sampling(tmp_path, sampled):
    with pytest.raises(InputError, match=r"train\.jsonl:1: .*'answer'"):
        areno.train(runs.grpo_recipe(tmp_path, grpo={"rewards": "exact_match"}))
    assert not sampled


def test_a_function_for_trl_trains_as_its_twin_does_and_may_pass_over_completions(tmp_path, sampled):
    async def vowels_of_all(completions, liked, log_metric, log_extra, **columns):
        log_metric("seen", len(completions))
        log_extra("length", list(map(len, completions)))
        return [sum(letter in own for letter in text) for text, own in zip(completions, liked, strict=True)]

    def twin(completion, row):
        return sum(letter in row["liked"] for letter in re.sub(r"<\|\w+\|>", "", completion))

    def first_two(completions, **columns):
        return [[1, 0, None, None][place % 4] for place in range(len(completions))]

    recipe = runs.grpo_recipe(tmp_path, train={"steps": 2}, data={"eval": None})
    del recipe["grpo"]["rewards"]
    expected = runs.weights(areno.train(recipe, rewards=[twin]))
    run = areno.train(recipe, rewards=[vowels_of_all], overwrite=True)
    assert all(weight.equal(expected[name]) for name, weight in runs.weights(run).items())
    assert tiny.metrics(run, "logged_seen") == [16, 16] and "length" in tiny.metrics(run, "completions")[0][0]

    run = areno.train(recipe, rewards=[first_two], overwrite=True)
    assert tiny.metrics(run, "reward") == tiny.metrics(run, "unscored") == [0.5, 0.5]
    lengths = [len(prompt) + len(completion.ids) for prompt, completion in zip(*sampled[-1], strict=True)]
    assert tiny.metrics(run, "tokens")[-1] == sum(lengths[0::4] + lengths[1::4])
