import pytest
import torch
import torch.nn.functional as F

from areno import ops
from tests.ops.accuracy import outputs_and_gradients, relative_error

ALLOWED = {torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 1e-2}
"""Relative errors. In half precision they are about two and a half units in the last place."""


def recurrence(q, k, v, g, beta, state=None, *, seq_idx=None, normalize_qk=True, scale=None):
    """The definition, token by token."""
    (b, _, h, dv), dk = v.shape, k.shape[-1]
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(h // x.shape[2], 2) for x in (q, k))
    state, outputs = v.new_zeros(b, h, dk, dv) if state is None else state, []
    for t, (q_t, k_t, v_t, g_t, beta_t) in enumerate(zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True)):
        if seq_idx is not None and t:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, 1, 1, 1)
        state = state * g_t.exp()[..., None, None]
        update = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * update[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2) * (scale or dk**-0.5))
    return torch.stack(outputs, 1), state


def draw(device, dtype=torch.float32, b=1, length=150, h=2, key_heads=1, dk=16, dv=16):
    q, k = torch.randn(2, b, length, key_heads, dk, device=device).to(dtype)
    v = torch.randn(b, length, h, dv, device=device).to(dtype)
    g, beta = torch.rand(2, b, length, h, device=device)
    return [q, k, v, -0.1 * g, beta]


def documents(device, *rows):
    return torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]).to(device)


def rule(q, k, v, g, beta, state=None, normalize_qk=True, **options):
    return ops.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, return_final_state=True, normalize_qk=normalize_qk, **options
    )


def assert_follows_the_recurrence(inputs, allowed=None, **options):
    truths = outputs_and_gradients(lambda *x: recurrence(*x, **options), [x.double() for x in inputs])
    results = outputs_and_gradients(lambda *x: rule(*x, **options), inputs)
    names = ["o", "the last state", "dq", "dk", "dv", "dg", "dbeta", "the first state's gradient"]
    errors = {name: relative_error(*pair) for name, *pair in zip(names, results, truths, strict=False)}
    assert max(errors.values()) <= (allowed or ALLOWED[inputs[0].dtype]), errors
    assert all(x.isfinite().all() for x in results)


@pytest.fixture
def hopper(device, monkeypatch):
    """An H100's tiles and copy engine."""
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    for module in ("delta_rule.tiling", "heads") if device.type == "cpu" else ():
        monkeypatch.setattr(f"areno.ops.{module}.has_large_shared_memory", lambda x: True)


@pytest.mark.parametrize("dtype", ALLOWED, ids=str)
def test_documents_and_states_follow_the_recurrence(dtype, backend, device):
    inputs = [*draw(device, dtype, b=2, length=70, dv=24), torch.randn(2, 2, 16, 24, device=device)]
    assert_follows_the_recurrence(inputs, seq_idx=documents(device, (1, 2, 61, 6), (70,)))


def test_hoppers_tiles_on_a_row_in_two_pieces(hopper, device, monkeypatch):
    monkeypatch.setattr("areno.ops.delta_rule.tiling.SMALL_SCRATCH", 1)
    inputs = [
        *draw(device, torch.bfloat16, length=300, h=1, dk=128, dv=128),
        torch.randn(1, 1, 128, 128, device=device),
    ]
    assert_follows_the_recurrence(inputs, seq_idx=documents(device, (260, 40)))


@pytest.mark.parametrize("lengths", [(256, 3, 400, 141), (800,), (10, 790), (799, 1)], ids=str)
def test_a_row_that_is_cut_into_segments(lengths, hopper, device):
    inputs = [*draw(device, torch.bfloat16, length=800, h=1), torch.randn(1, 1, 16, 16, device=device)]
    assert_follows_the_recurrence(inputs, seq_idx=documents(device, lengths))


def test_plain_keys_and_a_scale_of_ones_own(backend, device):
    q, k, *others = draw(device, length=40, key_heads=2, dk=20)
    assert_follows_the_recurrence([q, k / 5, *others], normalize_qk=False, scale=0.7)


def make_hard(case, q, k, v, g, beta):
    if case == "repeated keys":
        k, g, beta = (k[:, :1] + 0.05 * k).to(k.dtype), 0.01 * g, 1 - 0.01 * beta
    elif case == "no decay":
        g, beta = 0 * g, 1 - 0.01 * beta
    elif case == "strong decay":
        g = 100 * g
    elif case == "beta near 0":
        beta = beta**20 * (beta > 0.3)
    return [q, k, v, g, beta]


HARD = dict.fromkeys(["no decay", "strong decay", "beta near 0"], ALLOWED[torch.bfloat16])
# Under one key, each update undoes the last. An output is then the sum of a chunk's 64 rounded updates of its own size.
HARD["repeated keys"] = 64**0.5 * torch.finfo(torch.bfloat16).eps / 2


@pytest.mark.parametrize("case", HARD)
def test_hard_cases(case, backend, device):
    assert_follows_the_recurrence(make_hard(case, *draw(device, torch.bfloat16, h=1, dk=64, dv=32)), HARD[case])


def test_an_infinite_decay_forgets_everything(backend, device):
    q, k, v, g, beta = draw(device, length=40)
    forgetting = g.index_fill(1, torch.tensor([25], device=device), -torch.inf)
    expected = rule(q, k, v, g, beta, seq_idx=documents(device, (25, 15)))[0]
    assert relative_error(rule(q, k, v, forgetting, beta)[0], expected) < 1e-5


def test_nothing_at_all_flows_back_over_a_border(backend, device):
    inputs = [x.requires_grad_() for x in draw(device, torch.bfloat16, length=100)]
    o, _ = rule(*inputs, seq_idx=documents(device, (13, 60, 27)))
    for gradient in torch.autograd.grad(o[:, 73:].float().square().sum(), inputs):
        assert not gradient[:, :73].any()
        assert gradient[:, 74:].any()


def test_views_and_single_tokens(backend, device):
    q, k, v, g, beta = draw(device, b=2, length=1)
    assert_follows_the_recurrence([q, k, v.mT.contiguous().mT, g, beta, torch.randn(2, 2, 16, 16, device=device)])
    q, k, v = torch.randn(2, 9, 4, 16, device=device).split([1, 1, 2], 2)
    assert_follows_the_recurrence([q, k, v, *draw(device, b=2, length=9)[3:]])


def test_no_tokens_leave_the_state_as_it_was(backend, device):
    state = torch.randn(1, 2, 16, 16, device=device)
    o, final = rule(*draw(device, length=0), state)
    assert o.shape == (1, 0, 2, 16)
    assert torch.equal(final, state)


def test_heads_wider_than_the_kernels_take(backend, device):
    assert_follows_the_recurrence(draw(device, length=20, dv=192))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q[0], r"q: expected shape \[batch, length, key heads, key size\]"),
        (1, lambda k: k.half(), "k: expected dtype torch.float32, got torch.float16"),
        (2, lambda v: v[:, :, :1], "q: expected a number of heads that divides the 1 heads of v, got 2"),
        (3, lambda g: F.pad(g, (0, 1)), r"g: expected shape \[1, 150, 2\], got \[1, 150, 3\]"),
        (4, lambda beta: beta.long(), "beta: expected dtype"),
    ],
)
def test_a_wrong_argument_is_named(index, change, message):
    inputs = draw("cpu", key_heads=2)
    inputs[index] = change(inputs[index])
    with pytest.raises((TypeError, ValueError), match=message):
        ops.gated_delta_rule(*inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", *HARD])
def test_long_rows_are_accurate_and_repeat_bit_for_bit(case):
    """The float64 path stands in for the recurrence, whose every state would have to be kept."""
    inputs = make_hard(case, *draw("cuda", torch.bfloat16, length=16384, h=4, key_heads=2, dk=128, dv=128))
    results = outputs_and_gradients(rule, inputs)
    truths = outputs_and_gradients(rule, [x.double() for x in inputs])
    assert max(map(relative_error, results, truths)) <= HARD.get(case, ALLOWED[torch.bfloat16])
    assert all(map(torch.equal, results, outputs_and_gradients(rule, inputs)))
