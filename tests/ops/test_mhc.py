"""areno.ops.mhc on both backends, against formulas that share no code with it."""

import gc
import weakref

import pytest
import torch

from areno.ops import mhc
from tests.ops.accuracy import assert_accurate, outputs_and_gradients, relative_error

pytestmark = pytest.mark.usefixtures("backend")

EPS = 1e-6
# dtype, leading dimensions, n, C
SHAPES = [
    (torch.bfloat16, (19,), 4, 136),
    (torch.float32, (2, 3), 4, 37),
    (torch.float16, (1,), 2, 64),
    (torch.bfloat16, (3,), 8, 24),
    pytest.param((torch.bfloat16, (2, 1027), 4, 2560), marks=pytest.mark.gpu),
]


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def project(X, fn):
    """As transformers computes it under autocast: the product's operands have the dtype of the streams."""
    flat = wide(X).flatten(-2)
    normed = flat / (flat.square().mean(-1, keepdim=True) + EPS).sqrt()
    return wide(normed.to(X.dtype) @ fn.to(X.dtype).T)


def split_mixes(m, scale, base, n):
    sizes = [n, n, n * n][: len(scale)]
    z = (m * scale.repeat_interleave(torch.tensor(sizes, device=m.device)) + base).split(sizes, -1)
    steps = [lambda z: z.sigmoid() + EPS, lambda z: 2 * z.sigmoid(), lambda z: z.unflatten(-1, (n, n))]
    return tuple(step(section) for step, section in zip(steps, z, strict=False))


def sinkhorn(logits, iters=20):
    comb = logits.softmax(-1) + EPS
    for dim in [-2] + [-1, -2] * (iters - 1):
        comb = comb / (comb.sum(dim, keepdim=True) + EPS)
    return comb


def apply_pre(X, pre):
    return torch.einsum("...i,...ic->...c", pre, wide(X)).to(X.dtype)


def post(y, X, post, comb=None):
    mixed = wide(X) if comb is None else torch.einsum("...ij,...ic->...jc", comb, wide(X))
    return (torch.einsum("...j,...c->...jc", post, wide(y)) + mixed).to(X.dtype)


def pre(X, fn, scale, base):
    weights, *rest = split_mixes(project(X, fn), scale, base, X.shape[-2])
    return apply_pre(X, weights), *rest[:1], *map(sinkhorn, rest[1:])


def site(X, fn, scale, base):
    u, *mixes = pre(X, fn, scale, base)
    return post(u.sin(), X, *mixes)


def fused_site(X, fn, scale, base, keep=True):
    u, weights, comb = mhc.pre(X, fn, scale, base, keep=keep)
    return mhc.post(u.sin(), X, weights, comb)


class Inputs:
    def __init__(self, device, dtype=torch.float32, lead=(5,), n=4, width=16):
        def random(*shape):
            return torch.randn(shape, device=device)

        rows, self.n = n * (n + 2), n
        self.X, self.y = random(*lead, n, width).to(dtype), random(*lead, width).to(dtype)
        self.fn, self.scale, self.base = random(rows, n * width) / (n * width) ** 0.5, 1 + random(3) / 4, random(rows)
        self.m, self.weights, self.comb = random(*lead, rows), random(*lead, n), random(*lead, n, n)

    def site(self, sections=3):
        rows = [self.n, 2 * self.n, len(self.base)][sections - 1]
        return self.X, self.fn[:rows], self.scale[:sections], self.base[:rows]


@pytest.fixture(params=SHAPES, ids=str)
def given(request, device):
    return Inputs(device, *request.param)


def test_expand(given):
    assert_accurate(lambda x: mhc.expand(x, given.n), lambda x: torch.stack([x] * given.n, -2), given.y)


def test_merge_norm_weight(given):
    assert_accurate(mhc.merge_norm_weight, torch.mul, given.fn.to(given.X.dtype), torch.randn_like(given.fn[0]))


def test_project(given):
    assert_accurate(mhc.project, project, given.X, given.fn)


def test_project_keeps_float32_weights_precise_beside_bfloat16_streams(given):
    assert relative_error(mhc.project(given.X, given.fn), project(given.X.double(), given.fn.double())) < 2e-5


def test_split_mixes(given):
    assert_accurate(mhc.split_mixes, lambda *x: split_mixes(*x, given.n), given.m, given.scale, given.base)


def test_head_mix(given):
    inputs = given.weights, given.scale[:1], given.base[: given.n]
    assert_accurate(mhc.head_mix, lambda m, scale, base: (scale * m + base).sigmoid() + EPS, *inputs)


@pytest.mark.parametrize(("n", "iters", "spread"), [(4, 20, 1), (4, 20, 30), (2, 1, 1), (8, 3, 4)])
def test_sinkhorn(device, n, iters, spread):
    logits = spread * torch.randn(13, n, n, device=device)
    assert_accurate(lambda z: mhc.sinkhorn(z, iters), lambda z: sinkhorn(z, iters), logits)


def test_apply_pre(given):
    assert_accurate(mhc.apply_pre, apply_pre, given.X, given.weights)


def test_post(given):
    assert_accurate(mhc.post, post, given.y, given.X, given.weights, given.comb)


def test_post_without_comb_takes_an_output_of_another_dtype(device):
    given = Inputs(device)
    assert_accurate(lambda *x: mhc.post(*x, None), post, given.y.bfloat16(), given.X, given.weights)


def test_pre(given):
    assert_accurate(mhc.pre, pre, *given.site())


def test_site(given):
    assert_accurate(fused_site, site, *given.site())


def test_site_without_comb_and_final_collapse(device):
    assert_accurate(fused_site, site, *Inputs(device).site(2))
    assert_accurate(lambda *x: mhc.pre(*x)[0], pre, *Inputs(device).site(1))


def test_large_logits(device):
    given = Inputs(device, lead=(9,))
    given.base *= 8
    assert_accurate(fused_site, site, *given.site())
    given.base *= 1e4
    results, truths = outputs_and_gradients(fused_site, given.site()), outputs_and_gradients(site, given.site())
    torch.testing.assert_close(results, truths)


def test_norm_weight_and_views(device):
    given = Inputs(device, lead=(3, 2))
    X, w = given.X.transpose(0, 1)[..., ::2], torch.randn(32, device=device)
    assert_accurate(
        lambda X, fn, scale, base, w: mhc.pre(X, fn, scale, base, norm_weight=w),
        lambda X, fn, scale, base, w: pre(X, fn * w, scale, base),
        *(X, given.fn[:, ::2], given.scale, given.base, w),
    )


def test_no_tokens(device):
    given = Inputs(device, lead=(2, 0))
    streams, dX, *parameters = outputs_and_gradients(fused_site, given.site())
    assert streams.shape == dX.shape == given.X.shape
    assert not any(gradient.any() for gradient in parameters)
    for op, *inputs in [
        (lambda x: mhc.expand(x, 4), given.y),
        (mhc.project, given.X, given.fn),
        (mhc.split_mixes, given.m, given.scale, given.base),
        (mhc.sinkhorn, given.comb),
        (mhc.apply_pre, given.X, given.weights),
        (mhc.post, given.y, given.X, given.weights, given.comb),
    ]:
        assert outputs_and_gradients(op, inputs)[0].shape[:2] == (2, 0)


def test_mixes_that_are_reused_or_replaced_get_all_their_gradients(device):
    def tangle(pre, post):
        def run(X, *parameters):
            u, weights, comb = pre(X, *parameters)
            own = post(u, X, weights, comb), post(u.cos(), X, weights, comb)
            return *own, post(u, X, weights, comb.mT), post(u, X.flip(-1), weights, comb), comb.square()

        return run

    assert_accurate(tangle(mhc.pre, mhc.post), tangle(pre, post), *Inputs(device).site())


def test_recompute_replays_the_sites(given):
    others = [given, Inputs(given.X.device, given.X.dtype, given.y.shape[:-1], *given.X.shape[-2:]), given]
    pres, posts = [x.weights for x in others], [x.weights.flip(-1) for x in others]
    inputs, streams = mhc.recompute(given.X, pres, [x.y for x in others], posts, [x.comb for x in others])
    X, rounding = given.X, max(torch.finfo(given.X.dtype).eps / 2, 2e-7)
    for k, other in enumerate(others):
        assert relative_error(inputs[k], apply_pre(X.double(), pres[k].double())) < rounding
        assert torch.equal(streams[k], mhc.post(other.y, X, posts[k], other.comb))
        X = streams[k]


def test_recompute_takes_sites_that_differ(device):
    given = Inputs(device)
    sites = [(given.y.bfloat16(), given.weights, None), (given.y, given.weights, given.comb)]
    inputs, streams = mhc.recompute(given.X, [], *zip(*sites, strict=True))
    first = post(sites[0][0], given.X, given.weights)
    assert inputs == []
    torch.testing.assert_close(streams, [first, post(given.y, first, given.weights, given.comb)])


@pytest.mark.parametrize("sections", [3, 2])
def test_streams_that_are_not_kept_are_rebuilt_exactly(device, sections):
    inputs, kept = Inputs(device, torch.bfloat16, (2,)).site(sections), []

    def chain(keeps):
        def run(X, *parameters):
            kept.clear()
            with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
                for keep in keeps:
                    X = fused_site(X, *parameters, keep=keep)
            return X

        return outputs_and_gradients(run, inputs), kept.count(inputs[0].shape)

    expected, every_site = chain([True] * 4)
    results, two_blocks = chain([False, False, False, True])
    assert (every_site, two_blocks) == (4, 2)
    assert all(map(torch.equal, results, expected))


def test_a_backward_pass_frees_what_was_kept(device):
    X, *parameters = Inputs(device, lead=(1,)).site()
    X = 2 * X.requires_grad_()
    first = weakref.ref(X.untyped_storage())
    X = fused_site(X, *parameters)
    second = weakref.ref(X.untyped_storage())
    X = fused_site(X, *parameters, keep=False)
    gc.collect()  # the interpreter leaves its arguments in cycles
    assert first() is not None and second() is None
    X.sum().backward()
    gc.collect()
    assert first() is None


def test_rebuilding_survives_checkpointing_and_a_second_backward(device):
    X, *parameters = Inputs(device, lead=(1,)).site()
    X.requires_grad_()

    def two_sites(X):
        return fused_site(fused_site(X, *parameters), *parameters, keep=False)

    loss = two_sites(X).square().sum()
    (expected,) = torch.autograd.grad(loss, X, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, X)[0], expected)
    loss = torch.utils.checkpoint.checkpoint(two_sites, X, use_reentrant=False).square().sum()
    assert torch.equal(torch.autograd.grad(loss, X)[0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mhc.expand(x.y, 3), "n: expected 2, 4 or 8 streams, got 3"),
        (lambda x: mhc.project(x.X, x.fn.T), r"fn: expected shape \[rows, 64\], got \[64, 24\]"),
        (lambda x: mhc.split_mixes(x.m[:, 1:], x.scale, x.base), "m: expected n.n.2. mixes .* got 23"),
        (lambda x: mhc.sinkhorn(x.comb, 0), "iters: expected at least 1, got 0"),
        (lambda x: mhc.pre(x.X, x.fn, x.scale[:2], x.base), r"fn: expected shape \[8, 64\], got \[24, 64\]"),
        (lambda x: mhc.post(x.X, x.y, x.weights, x.comb), "X: expected 2, 4 or 8 streams, got 5"),
        (lambda x: mhc.recompute(x.X, [], [x.y], [], []), "expected one of each for every site, got 1, 0, 0 and 0"),
    ],
)
def test_wrong_arguments_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(Inputs(device))
