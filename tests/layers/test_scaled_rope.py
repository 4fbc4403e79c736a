"""Rope that depends on the length. The truth is a fresh stock model, on each document alone."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import areno
from areno.engine import Needs, score
from areno.engine.plugin import TINY
from areno.inference.generation import generate
from areno.models.conformance import assert_same, tiny_model
from areno.ops.attention.documents import Documents
from tests.models.test_wrappers import HostReads

pytestmark = pytest.mark.newest_transformers

CONTEXT = 16
LENGTHS = (5, 40, CONTEXT, CONTEXT + 1)
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": CONTEXT}
MODELS = {
    "phi3": {
        "original_max_position_embeddings": CONTEXT,
        "rope_parameters": LONG | {"short_factor": [1.0, 1.1, 1.2] * 2, "long_factor": [2.0, 5.0, 9.0] * 2},
    },
    "llama": {"max_position_embeddings": CONTEXT, "rope_parameters": DYNAMIC},
    "qwen3_vl": {"max_position_embeddings": CONTEXT, "rope_parameters": DYNAMIC | {"mrope_section": [6, 5, 5]}},
    "gemma3_text": {
        "max_position_embeddings": CONTEXT,
        "rope_parameters": {
            "full_attention": DYNAMIC,
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
}


def packed_and_padded(documents):
    """The inputs of each layout, and where the real tokens are."""
    device = documents[0].device
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])[None]
    yield {"input_ids": torch.cat(documents, 1), "position_ids": positions}, positions >= 0
    positions = torch.arange(max(LENGTHS), device=device).expand(len(LENGTHS), -1)
    real = positions < positions.new_tensor(LENGTHS)[:, None]
    ids = torch.zeros_like(positions).masked_scatter(real, torch.cat(documents, 1))
    yield {"input_ids": ids, "position_ids": positions, "attention_mask": real.long()}, real


@pytest.fixture
def documents(device):
    return torch.randint(3, 512, (1, sum(LENGTHS)), device=device).split(LENGTHS, 1)


@torch.no_grad()
def logits_alone(model, documents):
    """Dynamic rope remembers the longest row that it has seen, so each document gets a model of its own."""
    return torch.cat([copy.deepcopy(model)(input_ids=ids).logits[0] for ids in documents])


@pytest.mark.parametrize(("family", "patched"), [*((name, True) for name in MODELS), ("phi3", False), ("llama", False)])
def test_a_score_does_not_depend_on_what_lies_beside_it(family, patched, documents):
    model = tiny_model(family, **MODELS[family])
    expected = logits_alone(model, documents)
    assert not patched or not areno.patch(model).skipped
    assert_scores(model, documents, expected)


def test_so_too_in_a_family_without_a_plugin_whose_forward_reads_the_length_itself(documents, device):
    rope = LONG | {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "short_mscale": 1.0, "long_mscale": 4.0}
    config = AutoConfig.for_model("phimoe", **TINY, num_local_experts=2, rope_parameters=rope)
    model = AutoModelForCausalLM.from_config(config).to(device).eval()
    assert_scores(model, documents, logits_alone(model, documents))


def assert_scores(model, documents, logits):
    expected = logits.log_softmax(-1)[:, 7]
    for inputs, real in packed_and_padded(documents):
        predictors, borders = real.flatten().nonzero()[:, 0], Documents.from_positions(inputs["position_ids"])
        actual = score(model, inputs, borders, predictors, torch.full_like(predictors, 7), Needs()).logprobs
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_another_trainer_may_pack_or_pad_on_either_side(family, documents):
    model = tiny_model(family, **MODELS[family]).eval()
    expected = {"logits": logits_alone(model, documents)}
    areno.patch(model)
    packed, (padded, real) = packed_and_padded(documents)
    on_the_left = {"input_ids": torch.zeros_like(real, dtype=torch.long), "attention_mask": real.flip(1).long()}
    on_the_left["input_ids"].masked_scatter_(real.flip(1), torch.cat(documents, 1))
    for inputs, kept in (packed, (padded, real), (on_the_left, real.flip(1))):
        assert_same({"logits": model(**inputs).logits[kept].detach()}, expected)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_a_training_step_reads_no_length_on_the_host(family, documents):
    model, (inputs, _) = tiny_model(family, **MODELS[family]), next(packed_and_padded(documents))
    areno.patch(model)
    with HostReads(model.model.layers) as reads:
        model.model(**inputs)
    assert not reads.found


def test_generation_past_the_original_context_is_unchanged(device):
    model, ids = tiny_model("phi3", **MODELS["phi3"]).eval(), torch.randint(3, 512, (2, CONTEXT - 2), device=device)
    mask = torch.ones_like(ids)
    mask[0, :9] = 0
    options = {"attention_mask": mask, "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(input_ids=ids, **options)
    areno.patch(model)
    assert torch.equal(model.generate(input_ids=ids, **options), expected)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_a_sample_does_not_depend_on_a_longer_prompt_beside_it(family, documents):
    model, (short, long) = tiny_model(family, **MODELS[family]), (ids[0].tolist() for ids in documents[:2])
    (alone,) = generate(model, [short], stop_ids=(), max_new_tokens=4)
    beside, _ = generate(model, [short, long], stop_ids=(), max_new_tokens=4)
    assert beside.ids == alone.ids
    assert beside.logprobs == pytest.approx(alone.logprobs, abs=1e-5)
