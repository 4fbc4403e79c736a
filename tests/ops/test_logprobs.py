import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from areno import ops
from areno.ops.logprobs import chunked
from areno.ops.logprobs.divergence import Predictions, linear_divergence
from tests.ops.accuracy import DTYPES, assert_accurate, relative_error


def capped_logits(hidden, weight, bias=None, scale=1.0, softcap=None):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def formula(hidden, weight, targets, bias=None, scale=1.0, softcap=None):
    logits = capped_logits(hidden, weight, bias, scale, softcap)
    chosen = logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return (chosen - logits.logsumexp(-1)) * (targets != -100)


def case(device, dtype, shape=(2, 7), vocabulary=301):
    targets = torch.randint(vocabulary, shape, device=device)
    targets[..., ::3] = -100
    hidden = torch.randn(*shape, 32, device=device, dtype=dtype)
    return hidden, torch.randn(vocabulary, 32, device=device, dtype=dtype) / 3, targets


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_frozen_head_matches_the_formula(dtype, backend, device):
    hidden, weight, targets = case(device, dtype)
    assert_accurate(
        lambda h: ops.linear_logprobs(h, weight, targets), lambda h: formula(h, weight.to(h), targets), hidden
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("summed", [False, True])
def test_a_trained_head_with_bias_scale_and_cap_matches_the_formula(summed, dtype, backend, device):
    hidden, weight, targets = case(device, dtype)

    def expected(h, w, b):
        logprobs = formula(h, w, targets, b, 0.7, 3.0)
        return logprobs.sum() if summed else logprobs

    assert_accurate(
        lambda h, w, b: ops.linear_logprobs(h, w, targets, bias=b, scale=0.7, softcap=3.0, summed=summed),
        expected,
        hidden,
        weight,
        torch.randn(len(weight), device=device, dtype=dtype),
    )


@pytest.mark.parametrize(("rows", "vocabulary"), [(0, 9), (131, 9), (2, 70001)])
def test_any_number_of_chunks_and_blocks(rows, vocabulary, backend, device, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_LOGITS", 100)
    monkeypatch.setattr(chunked, "GPU_LOGITS", 100)
    assert_accurate(ops.linear_logprobs, formula, *case(device, torch.float32, (rows,), vocabulary))


@pytest.mark.parametrize(("softcap", "float32_logits"), [(None, False), (90.0, False), (None, True)])
def test_bfloat16_logits_far_above_the_targets_and_late_in_the_row(softcap, float32_logits, backend, device):
    hidden, weight, targets = case(device, torch.bfloat16, (6,), 9000)
    weight[5000], weight[8500] = 2 * hidden[1:3].sum(0), 5 * hidden[1]  # logits near 64 and 160
    targets[1], targets[2] = 7, 5000
    assert_accurate(
        lambda h: ops.linear_logprobs(h, weight, targets, scale=0.9, softcap=softcap, float32_logits=float32_logits),
        lambda h: formula(h, weight.to(h), targets, None, 0.9, softcap),
        hidden,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("trained", "summed"), [(False, False), (True, False), (True, True)])
def test_float32_logits_lose_nothing_to_a_common_offset(trained, summed, dtype, backend, device, monkeypatch):
    monkeypatch.setattr(chunked, "WIDENED", 32 * 100)
    hidden, weight, targets = case(device, dtype)
    hidden[..., 0], weight[:, 0] = 5, 5
    bias = torch.randn(len(weight)).to(weight)

    def actual(h, w=weight, b=bias):
        return ops.linear_logprobs(h, w, targets, bias=b, scale=0.7, softcap=50.0, summed=summed, float32_logits=True)

    def expected(h, w=weight, b=bias):
        logprobs = formula(h, w.to(h), targets, b.to(h), 0.7, 50.0)
        return logprobs.sum() if summed else logprobs

    assert relative_error(actual(hidden), expected(hidden.double())) < 2e-6
    assert_accurate(actual, expected, *([hidden, weight, bias] if trained else [hidden]))


@pytest.mark.parametrize(("dtype", "softcap"), [(torch.float32, None), (torch.bfloat16, 20.0)])
def test_the_entropies_are_those_of_the_formula(dtype, softcap, backend, device):
    hidden, weight, targets = case(device, dtype, (5,), 9000)
    weight[8500] = hidden[1]  # which makes that row all but certain, late
    entropies, options = torch.full((5,), torch.nan, device=device), {"scale": 0.7, "softcap": softcap}
    ops.linear_logprobs(hidden.requires_grad_(), weight, targets, float32_logits=True, entropies=entropies, **options)
    truth = torch.distributions.Categorical(logits=capped_logits(hidden.double(), weight.double(), None, 0.7, softcap))
    torch.testing.assert_close(entropies.double(), truth.entropy().detach(), rtol=0, atol=1e-5)


def test_float32_logits_keep_a_chunks_memory_and_the_backward_products_narrow(device, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_LOGITS", 384 * 301)
    monkeypatch.setattr(chunked, "GPU_LOGITS", 384 * 301)
    operands = []
    monkeypatch.setattr(chunked, "_add_product", lambda total, a, b, alpha: operands.append((len(a), a.dtype, b.dtype)))
    hidden, weight, targets = case(device, torch.bfloat16, (384,))
    ops.linear_logprobs(hidden.requires_grad_(), weight, targets, float32_logits=True)
    assert operands == [(128, torch.bfloat16, torch.bfloat16)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cuda_graph_records_float32_logits_under_autocast(dtype):
    hidden, weight, _ = case("cuda", dtype, (16,))
    bias, graph = torch.randn(len(weight)).to(weight), torch.cuda.CUDAGraph()
    with torch.autocast("cuda", dtype, cache_enabled=False):
        chunked.wide_linear(hidden, weight.float(), bias)
        with torch.cuda.graph(graph):
            logits = chunked.wide_linear(hidden, weight.float(), bias)
    hidden.normal_()
    graph.replay()
    assert relative_error(logits, capped_logits(hidden.double(), weight.double(), bias.double())) < 2e-6


def test_float16_keeps_the_gradient_of_improbable_tokens(backend, device):
    hidden, weight, targets = case(device, torch.float16, (4,), 5000)
    weight = weight.float().requires_grad_()
    with torch.autocast(device.type, torch.float16):
        total = ops.linear_logprobs(hidden * 2, weight, targets, summed=True)
    (gradient,) = torch.autograd.grad(total, weight)
    (truth,) = torch.autograd.grad(formula(hidden.double() * 2, weight.double(), targets).sum(), weight)
    faint = (truth.norm(dim=1) < 1e-7) & (truth.norm(dim=1) > 1e-8)
    assert faint.any()
    assert relative_error(gradient[faint], truth[faint]) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_gives_nan_for_a_target_outside_the_vocabulary(dtype, monkeypatch, device):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    hidden, weight, _ = case(device, dtype, (3,))
    logprobs = ops.linear_logprobs(hidden.requires_grad_(), weight, torch.tensor([301, 5, -1], device=device))
    assert logprobs.isnan().tolist() == [True, False, True]


def test_wrong_arguments_are_named():
    hidden, weight, targets = case("cpu", torch.float32)
    with pytest.raises(ValueError, match=r"weight: expected shape \[vocabulary, 32\], got \[32, 301\]"):
        ops.linear_logprobs(hidden, weight.T, targets)
    with pytest.raises(TypeError, match="targets: expected dtype"):
        ops.linear_logprobs(hidden, weight, targets.float())


def divergences(student, teacher, kind):
    q, p = Categorical(logits=student), Categorical(logits=teacher)
    mean = Categorical((q.probs + p.probs) / 2)
    pairs = {"forward": [(p, q)], "reverse": [(q, p)], "jsd": [(q, mean), (p, mean)]}[kind]
    return sum(kl_divergence(*pair) for pair in pairs) / len(pairs)


def divergence_formula(student, teacher, targets, kind):
    return divergences(student, teacher, kind)[targets != -100].sum()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("kind", "taught"), [("forward", 290), ("reverse", 301), ("jsd", 320)])
def test_the_divergence_from_a_teacher_of_another_size_matches_the_formula(kind, taught, dtype, backend, device):
    hidden, weight, targets = case(device, dtype, (14,))
    targets = targets.clamp(max=289)
    states, head = torch.randn(14, 48).to(hidden), torch.randn(taught, 48).to(hidden) / 3
    teacher, shared = Predictions(states, lambda rows: rows @ head.T, taught, 1.3, 5.0), min(taught, 301)

    def expected(h, w, b):
        logits = capped_logits(h, w, b, 0.7, 3.0), capped_logits(states.to(h), head.to(h), None, 1.3, 5.0)
        return divergence_formula(*(own[:, :shared] for own in logits), targets, kind)

    def actual(h, w, b):
        return linear_divergence(h, w, targets, teacher, kind, bias=b, scale=0.7, softcap=3.0)[0]

    assert_accurate(actual, expected, hidden, weight, torch.randn(301).to(hidden))


@pytest.mark.parametrize(("rows", "vocabulary"), [(131, 9), (2, 20001)])
def test_the_teachers_logits_exist_for_one_chunk_at_a_time(rows, vocabulary, backend, device, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_LOGITS", 100)
    monkeypatch.setattr(chunked, "GPU_LOGITS", 100)
    hidden, weight, targets = case(device, torch.float32, (rows,), vocabulary)
    logits, sizes = 2 * torch.randn(rows, vocabulary, device=device), []
    teacher = Predictions(logits, lambda chunk: sizes.append(len(chunk)) or chunk, vocabulary)
    assert_accurate(
        lambda h: linear_divergence(h, weight, targets, teacher, "reverse")[0],
        lambda h: divergence_formula(h @ weight.to(h).T, logits.to(h), targets, "reverse"),
        hidden,
    )
    assert max(sizes) <= 128 and sum(sizes) == rows
    _, logprobs = linear_divergence(hidden, weight, targets, teacher, "forward")
    torch.testing.assert_close(logprobs, formula(hidden, weight, targets))
