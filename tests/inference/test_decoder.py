"""areno's own decoder against stock transformers, and the work that it saves."""

import copy
import random
import weakref
from contextlib import contextmanager

import pytest
import torch

import areno
from areno.inference import batching, generation
from areno.inference.decoder import Decoder
from areno.inference.generation import Sampler, generate
from areno.inference.probe import can_decode
from areno.models.conformance import tiny_model
from areno.ops import decoding
from areno.ops.decoding.cache import Cache
from tests.models.test_conformance import FAMILIES

PROMPTS = [list(range(3, 3 + length)) for length in (6, 21, 6, 1, 9)]
LEFT_TO_TRANSFORMERS = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4_exp", "qwen4_moe")


def both(model_type, **config):
    """(a patched model, the same unpatched)"""
    model = tiny_model(model_type, lora=True, **config).eval()
    stock = copy.deepcopy(model)
    areno.patch(model)
    return model, stock


@torch.no_grad()
def assert_scored_alike(stock, prompts, completions, *, greedy=False):
    """By one pass over each whole row, without a cache."""
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt + completion.ids], device=stock.device)
        logprobs = stock(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert not greedy or completion.ids == logprobs.argmax(1).tolist()


@contextmanager
def passes(model):
    """The shape of each pass's ids."""
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        yield shapes


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Steps are queued ahead. They are padded with idle rows, and so are the prompts, to the shapes of graphs."""
    monkeypatch.setattr(Decoder, "follow_weights", lambda decoder: vars(decoder).update(_most_tokens=100, _pool=None))
    monkeypatch.setattr("areno.inference.decoder.Replayed", lambda forward, _: forward)
    monkeypatch.setitem(batching.STEPS_AT_ONCE, "cpu", 2)
    monkeypatch.setitem(batching.STEPS_MEANWHILE, "cpu", 4)
    monkeypatch.setattr(Decoder, "rows_of_step", lambda _, count: count + 1)


@pytest.mark.newest_transformers
@pytest.mark.parametrize("model_type", FAMILIES)
def test_greedy_samples_are_those_of_transformers(model_type, caplog):
    model, stock = both(model_type)
    completions = generate(model, PROMPTS, stop_ids=(), max_new_tokens=5, batch_size=3)
    assert_scored_alike(stock, PROMPTS, completions, greedy=True)
    assert can_decode(model, 26) != model_type.startswith(LEFT_TO_TRANSFORMERS)
    assert "sampling through" not in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_turns_slots_and_stops_mixes_up_the_rows(seed, request):
    """Episodes share prompts, end at random, outnumber the slots, and go on from their own tokens or from others."""
    if seed % 2:
        request.getfixturevalue("as_on_a_gpu")
    (model, stock), chance = both(["qwen3_next", "bamba", "gemma4_text"][seed // 2]), random.Random(seed)
    prompts = [chance.choice(PROMPTS) for _ in range(9)]
    with Sampler(model, batch_size=[4, 9, 6][seed % 3]).sampling(
        stop_ids=range(0, 512, 5), temperature=1.0
    ) as complete:
        for most in (14, 4, 4):
            limits = [chance.randint(1, most) for _ in prompts]
            completions = complete(prompts, max_new_tokens=limits, seeds=chance.sample(range(99), len(prompts)))
            assert_scored_alike(stock, prompts, completions)
            for own, limit in zip(completions, limits, strict=True):
                assert [token % 5 == 0 for token in own.ids] == [False] * (len(own.ids) - 1) + [not own.truncated]
                assert len(own.ids) == limit or (len(own.ids) < limit and not own.truncated)
            kept = [own.ids[chance.random() < 0.2 :] for own in completions]
            prompts = [prompt + ids + [7] * chance.randrange(3) for prompt, ids in zip(prompts, kept, strict=True)]


def test_prompts_take_a_few_shapes_up_to_the_size_that_gets_a_graph(as_on_a_gpu):
    model, stock = both("qwen3_5_text")
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    for rows, length, padded in [(1, 3, (1, 16)), (5, 16, (6, 16)), (3, 17, (3, 24)), (5, 17, (5, 17))]:
        prompts = [[3 + row] * length for row in range(rows)]
        with passes(model) as shapes:
            completions = generate(model, prompts, stop_ids=(), max_new_tokens=2, cuda_graphs=False)
        assert shapes[0] == padded
        assert_scored_alike(stock, prompts, completions, greedy=True)


def test_the_next_steps_are_queued_before_the_host_looks_at_any(as_on_a_gpu):
    (model, _), seen = both("llama"), []
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    with passes(model) as shapes:
        generate(
            model, [[3]], stop_ids=(), max_new_tokens=8, cuda_graphs=False, show=lambda _: seen.append(len(shapes) - 1)
        )
    assert seen == [0, 4, 4, 6, 6, 7, 7, 7]


def test_a_group_reads_its_prompt_once_and_keeps_one_copy_of_it(monkeypatch):
    (model, _), sizes = both("llama"), []
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    monkeypatch.setattr(Cache, "resize", lambda *given, real=Cache.resize: (sizes.append(given[1]), real(*given)))
    with passes(model) as shapes:
        generate(model, [PROMPTS[1]] * 8, stop_ids=(), max_new_tokens=3, temperature=1.0)
    assert shapes == [(1, 21), (8, 1), (8, 1)]
    assert sizes == [21 + 8 * 3, 0]


def test_a_waiting_row_takes_the_slot_of_one_that_has_ended(monkeypatch):
    monkeypatch.setattr(batching, "STEPS_AT_ONCE", {})
    monkeypatch.setattr(batching, "STEPS_MEANWHILE", {})
    model, _ = both("llama")
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    options = {"batch_size": 2, "cuda_graphs": False}  # a replay calls no hook
    with passes(model) as shapes:
        generate(model, [[3, n] for n in range(4)], stop_ids=(), max_new_tokens=[7, 3, 3, 3], **options)
    assert [rows for rows, length in shapes if length == 1] == [2] * 6


def test_prompts_are_read_ahead_several_at_a_time_and_every_step_is_full(monkeypatch):
    monkeypatch.setattr(batching, "STEPS_AT_ONCE", {})
    monkeypatch.setattr(batching, "STEPS_MEANWHILE", {})
    (model, stock), prompts = both("qwen3_5_text"), [[3, n] for n in range(14)]
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    options = {"stop_ids": (), "max_new_tokens": [2, 3, 4, 5, 6, 7, *[12] * 8], "batch_size": 8, "cuda_graphs": False}
    with passes(model) as shapes:
        completions = generate(model, prompts, **options)
    assert [rows for rows, length in shapes if length == 2] == [10, 2, 2]
    assert [rows for rows, length in shapes if length == 1][:11] == [8] * 11
    assert_scored_alike(stock, prompts, completions, greedy=True)


def test_a_step_keeps_its_rows_until_a_sixteenth_have_ended(monkeypatch):
    monkeypatch.setattr(batching, "STEPS_AT_ONCE", {})
    model, _ = both("llama")
    generate(model, [[3]], stop_ids=(), max_new_tokens=1)
    with passes(model) as shapes:
        generate(model, [[3, 4]] * 32, stop_ids=(), max_new_tokens=[2, 4, *[5] * 30], cuda_graphs=False)
    assert [rows for rows, _ in shapes[1:]] == [32, 32, 32, 30]


def test_the_next_turn_reads_only_its_new_tokens_and_the_cache_is_then_given_back():
    sampler = Sampler(both("qwen3_5_text")[0], cuda_graphs=False)
    with sampler.sampling(stop_ids=()) as complete:
        first = complete(PROMPTS[:2], max_new_tokens=[2, 9])
        later = [PROMPTS[0] + first[0].ids + [7, 8, 9]]
        with passes(sampler.model) as shapes:
            complete(later, max_new_tokens=2)
        assert shapes == [(1, 4), (1, 1)]
        cache = sampler.cache
        memory = [weakref.ref(buffer.tensor) for buffer in (*cache.by_token.values(), *cache.by_slot.values())]
    assert len(memory) == 4
    assert [tensor() for tensor in memory] == [None] * 4
    with sampler.sampling(stop_ids=()) as complete, passes(sampler.model) as shapes:  # the weights may have changed
        complete(later, max_new_tokens=1)
    assert shapes == [(1, len(later[0]))]


def test_gemmas_layers_that_share_keys_share_their_cache():
    sampler = Sampler(both("gemma4_text")[0])
    with sampler.sampling(stop_ids=(), max_new_tokens=2) as complete:
        complete(PROMPTS)
    config = sampler.model.config
    assert config.num_kv_shared_layers
    assert len(sampler.cache.by_token) == 2 * (config.num_hidden_layers - config.num_kv_shared_layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["forgets its state", "shares no state", "misplaces its keys"])
def test_a_decoder_that_is_wrong_is_found_out_and_not_used(fault, dtype, monkeypatch, caplog):
    model = tiny_model("bamba").to(dtype).eval()
    expected = generate(model, PROMPTS[:1], stop_ids=(), max_new_tokens=4)
    areno.patch(model)
    assert can_decode(copy.deepcopy(model), 10)
    if fault == "forgets its state":
        monkeypatch.setattr(decoding.Continuation, "by_slot", forgetting(decoding.Continuation.by_slot))
    elif fault == "shares no state":
        monkeypatch.setattr(
            Cache, "copy_states", lambda cache, *_: [own.tensor[1:].zero_() for own in cache.by_slot.values()]
        )
    else:
        monkeypatch.setattr(decoding.Continuation, "by_token", forgetting(decoding.Continuation.by_token))
    for _ in range(2):
        completions = generate(model, PROMPTS[:1], stop_ids=(), max_new_tokens=4)
        assert dtype != torch.float32 or completions == expected
    assert caplog.text.count("off its result in training") == 1


def test_a_decoder_that_raises_is_named_and_not_used(monkeypatch, caplog):
    model, stock = both("llama")
    monkeypatch.setattr(decoding, "attend", None)
    assert_scored_alike(stock, PROMPTS, generate(model, PROMPTS, stop_ids=(), max_new_tokens=3), greedy=True)
    assert "a trial of areno's decoder failed: TypeError" in caplog.text


def forgetting(method):
    def forgetful(*args):
        buffer = method(*args)
        buffer.tensor.zero_()
        return buffer

    return forgetful


def test_rope_that_changes_with_the_length_is_left_to_transformers_from_there_on():
    model, stock = both("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert_scored_alike(stock, PROMPTS, generate(model, PROMPTS, stop_ids=(), max_new_tokens=3))
    assert can_decode(model, 512)
    assert not can_decode(model, 513)


@pytest.mark.newest_triton
def test_a_step_on_the_kernels(monkeypatch, as_on_a_gpu):
    model, stock = both("qwen3_5_text")
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr(generation, "can_decode", lambda *_: True)  # the probe takes long in the interpreter
    monkeypatch.setattr("areno.ops.decoding.kernels.attention.MULTIPROCESSORS", 1)
    completions = generate(model, [[3, 4]] * 2, stop_ids=(), max_new_tokens=[2, 3], temperature=1.0)
    assert_scored_alike(stock, [[3, 4]] * 2, completions)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text", "bamba", "gemma4_text", "gpt_oss"])
def test_graphs_are_recorded_once_and_follow_the_weights_and_the_cache(model_type):
    (model, stock), graphs, obstacles = both(model_type), [], []
    sampler = Sampler(model)
    for turn, limit in enumerate((20, 20, 40, 30)):
        with sampler.sampling(stop_ids=(), temperature=1.0) as complete:
            prompts = [[token + turn for token in prompt] for prompt in PROMPTS]
            for limits in ([limit, 4, 5, 6, 7], [3] * 5):  # the second go on from the cache
                completions = complete(prompts, max_new_tokens=limits)
                assert_scored_alike(stock, prompts, completions)
                prompts = [[*prompt, *own.ids, 7] for prompt, own in zip(prompts[1:], completions[1:], strict=True)]
                prompts.append([9])
        graphs.append({shape: own.graph for shape, own in sampler._batcher.decoder._passes.items()})
        obstacles += [torch.full((2**size,), torch.nan, device="cuda") for size in range(8, 18) for _ in range(8)]
        for weight in [*model.parameters(), *stock.parameters()]:
            weight.data *= 1.1 if weight.requires_grad else 1
    assert graphs[1] == graphs[3]
    assert None not in graphs[1].values()
    assert {(length > 1, is_opening) for _, length, is_opening in graphs[1]} == {(0, 0), (1, 0), (1, 1)}
    with sampler.sampling(stop_ids=range(0, 512, 10), temperature=1.0) as complete:
        completions = complete(PROMPTS, max_new_tokens=20)
    assert_scored_alike(stock, PROMPTS, completions)
    assert not all(own.truncated for own in completions)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_replay_gives_the_bits_of_the_first_call_as_a_resumed_run_needs(model_type):
    sampler, calls = Sampler(both(model_type)[0].bfloat16()), []
    for _ in range(3):
        with sampler.sampling(stop_ids=range(0, 512, 40), temperature=1.0) as complete:
            calls.append([own.logprobs for own in complete(PROMPTS, max_new_tokens=20)])
    assert calls[0] == calls[1] == calls[2]
    assert all(own.graph for own in sampler._batcher.decoder._passes.values()) and sampler.cache.by_token
