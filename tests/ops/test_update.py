"""The update of weights and moments that are stored in few bits, against torch's AdamW in float64."""

import pytest
import torch

from areno.ops.update import Rule, State, exact, update

BETAS = (0.9, 0.999)
KINDS = ["float32", "bfloat16", "8bit"]


def start(kind, shape, device):
    weight = torch.randn(shape, device=device).to(torch.float32 if kind == "float32" else torch.bfloat16)
    remainder = None if kind == "float32" else torch.zeros_like(weight, dtype=torch.int8)
    if kind != "8bit":
        return weight, State(remainder, torch.zeros_like(weight), torch.zeros_like(weight))
    scales = torch.zeros(len(weight), -(-weight[0].numel() // 256), 2, device=device)
    return weight, State(remainder, remainder.clone(), remainder.byte(), scales)


def step(weight, gradient, state, number, lr, factor=1.0, decay=0.0):
    scalars = torch.tensor([lr, factor, number, *(1 - beta**number for beta in BETAS)], device=weight.device)
    update(weight, gradient.to(weight.dtype), state, scalars, Rule(BETAS, decay, 7))


@pytest.mark.parametrize(("kind", "bound"), [("float32", 1e-4), ("bfloat16", 0.02), ("8bit", 0.05)])
def test_it_follows_adamw(kind, bound, backend, device):
    """The bound is on the error, as a share of the distance that the weights have moved."""
    weight, state = start(kind, (3, 2, 150), device)
    first, truth = weight.double(), weight.double()
    plain = torch.optim.AdamW([truth], 1e-3, BETAS, weight_decay=0.5)
    sizes = torch.randn_like(truth).exp() * 1e-3
    for number in range(1, 13):
        truth.grad = (sizes * (0.5 + torch.randn_like(truth))).to(weight.dtype).double()
        plain.step()
        step(weight, 4 * truth.grad, state, number, 1e-3, factor=0.25, decay=0.5)
    value = exact(weight, state.remainder)
    assert (value - truth).norm() < bound * (truth - first).norm()
    assert ((value - weight).abs() <= (value - value.to(weight.dtype)).abs()).all()  # the weight is the nearest


def test_an_update_far_below_the_last_stored_bit_counts_on_average(device):
    weight = torch.full((100_000,), 1.5, dtype=torch.bfloat16, device=device)
    state = State(torch.zeros_like(weight, dtype=torch.int8))
    for number in range(1, 21):
        step(weight, torch.ones_like(weight), state, number, 2**-20)  # a 32nd of the remainder's unit
    moved = 1.5 - exact(weight, state.remainder).double()
    assert moved.mean().item() == pytest.approx(20 * 2**-20, rel=0.02)
    assert moved.var().item() == pytest.approx(20 * 2**-30 * 31 / 32**2, rel=0.05)  # the steps' draws are independent


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_mean_square_decays_by_less_than_its_last_bit(kind, device):
    """Rounded to the nearest, 0.999 v is v again, and the steps shrink for ever."""
    weight, state = start(kind, (64, 256), device)
    step(weight, 1 + torch.rand_like(weight), state, 1, 0.0)

    def mean_square():
        return (
            state.exp_avg_sq.float() if kind != "8bit" else state.exp_avg_sq.float() ** 4 * state.scales[..., 1]
        ).mean()

    before = mean_square()
    for number in range(2, 102):
        step(weight, torch.zeros_like(weight), state, number, 0.0)
    assert (mean_square() / before).item() == pytest.approx(0.999**100, rel=0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_both_paths_draw_the_same_bits_and_step_0_changes_nothing(kind, device, monkeypatch):
    monkeypatch.setattr("areno.ops.update.reference.CPU_ELEMENTS", 1000)
    results = []
    for backend in ("torch", "triton"):
        monkeypatch.setenv("ARENO_BACKEND", backend)
        torch.manual_seed(0)
        weight, state = start(kind, (9, 333), device)
        for number in (1, 2):
            step(weight, torch.randn_like(weight).index_fill(0, torch.tensor(4, device=device), 0), state, number, 1e-2)
        results.append([x.clone() for x in (weight, *state) if x is not None])
        step(weight, torch.full_like(weight, torch.nan), state, 0, 1e-2)
        torch.testing.assert_close([x for x in (weight, *state) if x is not None], results[-1], rtol=0, atol=0)
    for ours, theirs in zip(*results, strict=True):  # float32's own rounding tips a few of the draws
        assert torch.isclose(ours.double(), theirs.double(), rtol=1e-4, atol=0).double().mean() > 0.99


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_weight_that_overflows_stays_visible(backend, device):
    weight, state = start("bfloat16", (8,), device)
    for number in (1, 2):
        step(weight, torch.ones_like(weight), state, number, torch.inf, decay=0.1)
    assert not weight.isfinite().any()
