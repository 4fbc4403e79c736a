import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from areno.ops import ssd, ssd_chunk_cumsum, ssd_chunk_scan, ssd_chunk_state, ssd_state_passing
from tests.ops.accuracy import outputs_and_gradients, relative_error
from tests.ops.recurrence import recurrence

NAMES = ["x", "dt", "A", "B", "C", "D", "dt_bias", "initial_state"]
# In half precision, a little over one rounding of each operand of a product and one of the result.
ALLOWED = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def draw(device, length, dtype=torch.float32, *, b=1, h=2, g=1, p=16, n=16, rate=1.0, bias=-3.0):
    """Arguments in the order of NAMES. A token keeps about exp(-rate · softplus(bias)) of the state."""
    x, dt, B, C = (torch.randn(b, length, *shape).to(dtype) for shape in [(h, p), (h,), (g, n), (g, n)])
    A, D, dt_bias = -rate * (0.5 + torch.rand(h)), torch.randn(h), bias + torch.rand(h)
    return [t.to(device) for t in (x, dt, A, B, C, D, dt_bias, torch.randn(b, h, p, n))]


def numbered(device, *rows):
    """seq_idx for rows of document lengths. Neighbours differ, which is all that marks a border."""
    return torch.stack([(torch.arange(len(row)) % 2).repeat_interleave(torch.tensor(row)) for row in rows]).to(device)


def assert_agree(op, formula, inputs):
    results = outputs_and_gradients(op, inputs)
    truths = outputs_and_gradients(formula, [t.double() for t in inputs])
    names = ["y", "final state"][: len(results) - len(inputs)] + [f"d {name}" for name in NAMES[: len(inputs)]]
    errors = {name: relative_error(*pair) for name, *pair in zip(names, results, truths, strict=True)}
    assert {name: error for name, error in errors.items() if not error <= ALLOWED[inputs[0].dtype]} == {}


def assert_follows_the_recurrence(inputs, seq_idx=None, limit=None):
    def op(x, dt, A, B, C, D, dt_bias, state):
        options = {"dt_softplus": True, "dt_limit": limit, "seq_idx": seq_idx, "return_final_state": True}
        return ssd(x, dt, A, B, C, D=D, dt_bias=dt_bias, initial_state=state, **options)

    assert_agree(op, lambda *t: recurrence(*t, seq_idx=seq_idx, limit=limit), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_lengths_around_a_tile(backend, device, length, dtype):
    assert_follows_the_recurrence(draw(device, length, dtype, h=1))


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        (torch.float32, [[1, 2, 29, 32, 71], [63, 2, 63, 1, 6]]),
        (torch.bfloat16, [[1, 2, 61, 192, 1, 300, 3]]),
        (torch.float16, [[255, 2, 70]]),
    ],
)
def test_documents_with_borders_on_and_off_chunk_edges(backend, device, dtype, rows):
    inputs = draw(device, sum(rows[0]), dtype, b=len(rows), h=1, rate=0.1)
    assert_follows_the_recurrence(inputs, numbered(device, *rows))


def test_nothing_at_all_crosses_a_border(backend, device):
    x, dt, A, B, C, *_ = draw(device, 300, torch.bfloat16, h=1, rate=0.01)
    inputs = [t.requires_grad_() for t in (x, B, C)]
    seq_idx = numbered(device, [100, 170, 30])
    y = ssd(x, dt, A, B, C, dt_softplus=True, seq_idx=seq_idx)
    for gradient in torch.autograd.grad(y[:, 100:270].sum(), inputs):
        assert gradient[:, 100:270].any()
        assert not gradient[:, :100].any()
        assert not gradient[:, 270:].any()


DECAYS = {"weak": {"rate": 1e-3}, "strong": {"rate": 8.0, "bias": 0.0}}


@pytest.mark.parametrize("decay", DECAYS)
def test_weak_and_strong_decay_over_several_chunks(backend, device, decay):
    assert_follows_the_recurrence(draw(device, 520, torch.bfloat16, h=1, **DECAYS[decay]))


@pytest.mark.parametrize("documents", [[30, 200, 30], [260]], ids=str)
@pytest.mark.parametrize("multiprocessors", [1, 2])
def test_a_walk_in_one_piece_and_in_uneven_segments(device, multiprocessors, documents, monkeypatch):
    """On so small a GPU five chunks make one segment forwards and two back, or three each way."""
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.state_space.tiling.MULTIPROCESSORS", multiprocessors)
    assert_follows_the_recurrence(draw(device, 260, h=1, rate=0.1), numbered(device, documents))


@pytest.mark.parametrize("decay", DECAYS)
def test_16k_tokens(device, decay):
    """On the device's own path: the interpreter would take a minute."""
    assert_follows_the_recurrence(draw(device, 16384, torch.bfloat16, p=4, n=4, **DECAYS[decay]))


@pytest.mark.parametrize(
    ("p", "n", "dtype"), [(80, 24, torch.float16), (40, 256, torch.bfloat16), (36, 72, torch.float32)]
)
def test_groups_and_sizes_that_take_several_blocks(backend, device, p, n, dtype):
    assert_follows_the_recurrence(draw(device, 20, dtype, h=4, g=2, p=p, n=n), limit=(0.03, 0.2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("p", "n", "dtype"),
    [(64, 128, torch.bfloat16), (128, 256, torch.float16), (128, 64, torch.bfloat16), (64, 128, torch.float32)],
)
def test_published_sizes(device, p, n, dtype):
    inputs = draw(device, 700, dtype, b=2, h=24, g=2, p=p, n=n, rate=0.3)
    assert_follows_the_recurrence(inputs, numbered(device, [256, 3, 441], [700]))


def test_a_second_backward_pass_gives_the_same(device, monkeypatch):
    """It has to do without the forward pass's cuts."""
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    inputs = [t.requires_grad_() for t in draw(device, 70, h=1)[:5]]
    loss = ssd(*inputs, dt_softplus=True).square().sum()
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_no_options_and_views(backend, device):
    x, dt, A, B, C, *_ = draw(device, 10, h=17, p=4, n=8)

    def op(x, dt, A, B, C):
        B, C = torch.cat([B, C], 3).chunk(2, 3)
        return ssd(x.transpose(1, 2).contiguous().transpose(1, 2), dt, A.repeat_interleave(2)[::2], B, C)

    assert_agree(op, lambda *t: recurrence(*t, softplus=False)[0], [x, dt.abs() / 10, A, B, C])


@pytest.mark.parametrize(("dtype", "chunk_size"), [(torch.float32, 48), (torch.bfloat16, 128)])
def test_the_four_stages_make_the_scan(backend, device, dtype, chunk_size):
    def chain(x, dt, A, B, C, D, dt_bias):
        delta, levels = ssd_chunk_cumsum(dt, A, dt_bias, chunk_size, True)
        assert delta.shape == levels.shape == (2, 4, 3, chunk_size)
        states = ssd_state_passing(ssd_chunk_state(x, B, delta, levels), levels)
        assert states.shape == (2, 3, 4, 16, 24)
        return ssd_chunk_scan(x, states, C, levels, D, B=B, dt=delta)

    inputs = draw(device, 2 * chunk_size + 5, dtype, b=2, h=4, g=2, n=24, rate=0.2)
    assert_agree(chain, lambda *t: recurrence(*t)[0], inputs[:7])


def test_no_tokens_hand_the_state_on(backend, device):
    x, dt, A, B, C, _, _, state = draw(device, 0)
    y, final = ssd(x, dt, A, B, C, initial_state=state, return_final_state=True)
    assert y.shape == x.shape
    assert torch.equal(final, state)


def test_the_pytorch_path_is_linear_in_the_length():
    def cost(length):
        inputs, saved = [t.requires_grad_() for t in draw("cpu", length)[:5]], []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t)
        with hooks, FlopCounterMode(display=False) as counter:
            ssd(*inputs, dt_softplus=True)
        return torch.tensor([sum(saved), counter.get_total_flops()])

    assert (cost(4096) / cost(512)).tolist() == pytest.approx([8, 8], rel=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt": torch.zeros(1, 5, 3)}, r"dt: expected shape \[1, 5, 2\], got \[1, 5, 3\]"),
        ({"B": torch.zeros(1, 5, 3, 16)}, "B: expected a number of groups that divides the 2 heads of x, got 3"),
        ({"C": torch.zeros(1, 5, 1, 16).half()}, "C: expected dtype torch.float32, got torch.float16"),
        ({"seq_idx": torch.zeros(1, 5)}, "seq_idx: expected dtype torch.int32 or torch.int64, got torch.float32"),
        ({"dt_limit": (1, 0)}, "dt_limit: expected .* low <= high"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ssd(**dict(zip(NAMES, draw("cpu", 5), strict=True)) | change)


@pytest.mark.gpu
@pytest.mark.parametrize("final", [False, True])
def test_under_torch_compile(device, final):
    seq_idx = numbered(device, [100, 3, 197])

    def op(x, dt, A, B, C, D, dt_bias, state):
        options = {"dt_softplus": True, "seq_idx": seq_idx, "return_final_state": final}
        return ssd(x, dt, A, B, C, D=D, dt_bias=dt_bias, initial_state=state, **options)

    def formula(*inputs):
        return recurrence(*inputs, seq_idx=seq_idx)[: 1 + final]

    assert_agree(torch.compile(op, fullgraph=True), formula, draw(device, 300, torch.bfloat16, h=6, rate=0.1))
