import numpy as np
import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import areno
from areno.inference.probe import can_decode
from areno.layers.role import role_of
from areno.models.conformance import tiny_model
from tests import tiny
from tests.inference.test_decoder import assert_scored_alike


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_n_completions_for_each_prompt_with_or_without_a_plugin(model_type):
    model = tiny.model(model_type)
    groups = areno.sample(model, [[3, 4, 5], [6]], n=3, max_new_tokens=4)
    assert model.training
    assert not any(map(role_of, model.modules()))
    for prompt, group in zip([[3, 4, 5], [6]], groups, strict=True):
        assert len({tuple(own.ids) for own in group}) == 3
        assert_scored_alike(model.eval(), [prompt] * 3, group)


def test_a_sample_follows_from_the_seed_and_its_own_prompt():
    model = tiny_model("llama", lora=True)
    areno.patch(model)

    def sample(prompts, **options):
        return areno.sample(model, prompts, max_new_tokens=6, **{"n": 2} | options)

    first, other, again = sample([[3, 4], [5, 6], [3, 4]])
    assert first != again
    assert sample(torch.tensor([[5, 6], [3, 4]])) == sample([np.array([5, 6]), (3, 4)]) == [other, first]
    assert sample([[3, 4]], n=1) == [first[:1]]
    assert sample([[3, 4]], seed=1) != [first]
    assert sample([[3, 4]], stop_ids=first[0].ids[2])[0][0].ids == first[0].ids[:3]
    assert sample([]) == []
    with model.disable_adapter():
        assert_scored_alike(tiny_model("llama").eval(), [[3, 4]] * 2, sample([[3, 4]])[0])


def test_a_compiled_model_and_a_learnt_prompt_sample_as_themselves():
    model = tiny.model().eval()
    expected = areno.sample(model, [[3, 4]], max_new_tokens=4)
    assert areno.sample(torch.compile(model), [[3, 4]], max_new_tokens=4) == expected

    prompted = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    [[completion]] = areno.sample(prompted, [[3, 4]], max_new_tokens=1, temperature=0)
    expected = prompted(input_ids=torch.tensor([[3, 4]])).logits[0, -1].log_softmax(-1).max()
    assert completion.logprobs == pytest.approx([expected.item()], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": ["Hello"]}, r"prompts\[0\]: expected a list of token ids"),
        ({"prompts": [3, 4]}, r"prompts\[0\]: expected a list of token ids"),
        ({"prompts": [[3], [4.5]]}, r"prompts\[1\]: expected a list of token ids"),
        ({"prompts": [[3], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[-100]]}, "the model has no token -100"),
        ({"stop_ids": ["</s>"]}, "stop_ids: expected a list of token ids"),
        ({"max_new_tokens": 0}, "max_new_tokens: expected"),
        ({"n": 1.5}, "n: expected"),
        ({"temperature": float("nan")}, "temperature: expected"),
        ({"top_p": 0}, "top_p: expected"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(areno.InputError, match=message):
        areno.sample(tiny.model(), **{"prompts": [[3]], "max_new_tokens": 2} | changes)


@pytest.mark.parametrize("quantize", ["nf4", "fp8"])
def test_quantized_weights_sample_as_they_train(tmp_path, quantize):
    recipe = tiny.recipe(tmp_path, model={"quantize": quantize}, train={"steps": 1, "samples": 0})
    model = areno.load(areno.train(recipe))
    areno.patch(model)
    assert can_decode(model, 9)
    assert_scored_alike(model, [[3, 4, 5]] * 2, areno.sample(model, [[3, 4, 5]], n=2, max_new_tokens=4)[0])
