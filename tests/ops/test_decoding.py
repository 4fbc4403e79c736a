"""Tokens that go through the cache in pieces give what the formula gives on the whole rows."""

import pytest
import torch
import torch.nn.functional as F

from areno.ops import decoding
from areno.ops.decoding.cache import Buffer, Cache, Place
from areno.ops.decoding.kernels import attention as attention_kernels
from tests.ops import test_attention, test_convolution, test_delta_rule
from tests.ops.accuracy import relative_error
from tests.ops.recurrence import recurrence

PASSES = [(1, 1), (3, 1), (0, 1), (1, 1)]
"""How many tokens each of the two rows gets in each pass after the prompt."""


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan(monkeypatch):
    def allocate(buffer, *args, original=Buffer.allocate):
        original(buffer, *args)
        buffer.tensor.fill_(torch.nan)

    monkeypatch.setattr(Buffer, "allocate", allocate)


def draw(prompt, *shapes, **kind):
    """Two rows with a prompt in common, as views into one projection."""
    widths = [torch.Size(shape).numel() for shape in shapes]
    x = torch.randn(2, prompt + 5, sum(widths), **kind)
    x[1, :prompt] = x[0, :prompt]
    return [part.unflatten(2, shape) for part, shape in zip(x.split(widths, 2), shapes, strict=True)]


def in_pieces(op, inputs, prompt):
    """The outputs of each row. Every pass has an idle row too, in a slot that is in use, and padding of its own."""
    cache, device = Cache(), inputs[0].device
    cache.resize(prompt + 13, 3)

    def run(places, **options):
        length, table = max(place.new for place in places), torch.tensor(places, dtype=torch.int32, device=device)
        at = (table[:, 4, None] + torch.arange(length, device=device)).clamp(max=prompt + 4)
        rows = torch.arange(len(places), device=device)[:, None] % 2
        pieces = (torch.cat([x[rows, at]] * 2, -1)[..., : x.shape[-1]] for x in inputs)  # not dense
        out = op(*pieces, decoding.Continuation(cache, table, **options))
        assert out.isfinite().all()
        return [own[: place.new] for own, place in zip(out, places, strict=True)]

    places = [Place(2, 7, prompt, prompt + 8), Place(0, 7, prompt, 1)]
    outputs = [run([places[0]._replace(new=prompt)], is_opening=True) * 2]
    cache.copy_states(*torch.tensor([[2], [0]], device=device))
    places = [place._replace(past=prompt) for place in places]
    for counts in PASSES:
        places = [own._replace(past=own.past + own.new, new=new) for own, new in zip(places, counts, strict=True)]
        outputs.append(run([*places, Place()])[:2])
    return [torch.cat(row) for row in zip(*outputs, strict=True)]


def assert_follows(op, formula, inputs, prompt):
    """What comes after the prompt is within twice the formula's own error in that dtype, or within rounding."""
    truths, eager = formula(*(x.double() for x in inputs)), formula(*inputs)
    for ours, truth, plain in zip(in_pieces(op, inputs, prompt), truths, eager, strict=True):
        after = slice(prompt, len(ours))
        allowed = max(2 * relative_error(plain[after], truth[after]), torch.finfo(ours.dtype).eps / 2, 2e-6)
        assert relative_error(ours[after], truth[after]) <= allowed


@pytest.mark.parametrize(
    ("dtype", "prompt", "heads", "dims", "parts", "options"),
    [
        (torch.float32, 70, (6, 1), (24, 8), 1, {}),
        (torch.bfloat16, 70, (4, 2), (16, 16), 2, {"softcap": 2.0, "sinks": True}),
        (torch.float32, 1, (2, 1), (16, 16), 4, {"window": 3, "sinks": True}),
        (torch.float16, 40, (1, 1), (512, 512), 1, {"window": 20}),
    ],
)
def test_attention_to_the_cache(backend, device, monkeypatch, dtype, prompt, heads, dims, parts, options):
    monkeypatch.setattr(attention_kernels, "MULTIPROCESSORS", parts * 3 * heads[1])
    q, k, v = draw(prompt, (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1]), device=device, dtype=dtype)
    options = options | ({"sinks": torch.randn(heads[0], device=device, dtype=dtype)} if "sinks" in options else {})
    positions = torch.arange(prompt + 5, device=device).expand(2, -1)
    assert_follows(
        lambda *given: decoding.attend(*given, decoding.Scoring(0.3, **options)),
        lambda *qkv: test_attention.formula(*qkv, positions, **options),
        (q, k, v),
        prompt,
    )


@pytest.mark.parametrize(("dtype", "prompt", "silu"), [(torch.float32, 1, True), (torch.bfloat16, 6, False)])
def test_the_convolution(backend, device, dtype, prompt, silu):
    weight, bias = torch.randn(520, 4, device=device, dtype=dtype), torch.randn(520, device=device, dtype=dtype)
    assert_follows(
        lambda x, continuation: decoding.convolve(x, weight, bias, continuation, silu=silu),
        lambda x: test_convolution.formula(x, weight.to(x), bias.to(x), lengths=[prompt + 5], activation=silu),
        draw(prompt, (520,), device=device, dtype=dtype),
        prompt,
    )


@pytest.mark.parametrize(("dtype", "prompt"), [(torch.float32, 1), (torch.bfloat16, 6)])
def test_mambas_scan(backend, device, dtype, prompt):
    A_log, D, bias = torch.randn(3, 4, device=device) / 2
    limit = (0.2, 0.9)
    assert_follows(
        lambda x, dt, B, C, continuation: decoding.ssd(
            x, dt, B, C, D, decoding.Decay(A_log, bias, limit), continuation
        ),
        lambda x, dt, B, C: recurrence(x, dt, -A_log.exp().to(x), B, C, D.to(x), bias.to(x), limit=limit)[0],
        draw(prompt, (4, 12), (4,), (2, 24), (2, 24), device=device, dtype=dtype),
        prompt,
    )


@pytest.mark.parametrize(("dtype", "prompt", "dk"), [(torch.float32, 1, 200), (torch.bfloat16, 6, 16)])
def test_the_delta_rule(backend, device, dtype, prompt, dk):
    decay = decoding.Decay(*torch.randn(2, 2, device=device) / 2 - 1)

    def formula(q, k, v, a, b):
        g = -decay.A_log.exp().to(a) * F.softplus(a + decay.bias.to(a))
        return test_delta_rule.recurrence(q, k, v, g, b.sigmoid())[0]

    assert_follows(
        lambda *given: decoding.gated_delta_rule(*given[:5], decay, given[5]),
        formula,
        draw(prompt, (1, dk), (1, dk), (2, 24), (2,), (2,), device=device, dtype=dtype),
        prompt,
    )


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_the_chosen_token_is_where_the_distribution_reaches_the_draw(backend, device, temperature):
    logits = (3 * torch.randn(8, 6600, device=device)).bfloat16()[:, :6500]
    logits[:, :3], logits[:, 2000:4200], logits[:, -3:] = -torch.inf, -torch.inf, -torch.inf
    draws = torch.tensor([2**-24, 0.1, 0.3, 0.5, 0.7, 0.9, 0.999, 1.0], device=device)
    tokens, logprobs = decoding.choose(logits, draws, temperature)

    truth = (logits.double() / (temperature or 1)).log_softmax(-1)
    own = truth.gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logprobs.double(), own, rtol=0, atol=1e-5)
    assert own.isfinite().all()
    if temperature:
        reached = truth.exp().cumsum(1).gather(1, tokens[:, None])[:, 0]
        assert ((reached - own.exp() - 1e-5 < draws) & (draws < reached + 1e-5)).all()
    else:
        assert torch.equal(tokens, logits.argmax(1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_model_still_gets_a_token_that_it_has(backend, device, temperature):
    tokens, logprobs = decoding.choose(
        torch.full((1, 10), torch.nan, device=device), torch.ones(1).to(device), temperature
    )
    assert 0 <= tokens.item() < 10
    assert logprobs.isnan().all()
