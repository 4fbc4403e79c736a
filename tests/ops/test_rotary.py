import pytest
import torch

from areno import ops
from areno.ops.rotary import HeadNorm, split_and_rope
from tests.ops.accuracy import DTYPES, assert_accurate


def formula(x, cos, sin):
    cos, sin, n = cos[..., None, :].to(x.dtype), sin[..., None, :].to(x.dtype), cos.shape[-1]
    turned = torch.cat([-x[..., n // 2 : n], x[..., : n // 2]], -1)
    return torch.cat([x[..., :n] * cos + turned * sin, x[..., n:]], -1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "dim", "rotated"), [(37, 64, 64), (5, 24, 12), (0, 16, 16)])
def test_values_and_gradients_match_the_formula(tokens, dim, rotated, dtype, backend, device):
    x = torch.randn(2, 3, tokens, dim, device=device, dtype=dtype).transpose(1, 2)
    cos, sin = torch.randn(2, 1, tokens, rotated, device=device, dtype=dtype)
    assert_accurate(lambda x: ops.rope(x, cos, sin), lambda x: formula(x, cos, sin), x)


def test_the_tables_take_gradients_too(backend, device):
    assert_accurate(ops.rope, formula, torch.randn(2, 5, 3, 8, device=device), *torch.randn(2, 5, 8, device=device))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("rotated", "gated", "values"), [(24, False, False), (6, True, False), (24, False, True)])
def test_heads_are_split_normalised_and_rotated(rotated, gated, values, dtype, backend, device):
    cos, sin = torch.randn(2, 70, rotated, device=device, dtype=dtype)

    def normalised(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * (1 + weight)

    def apart(qkv, wq, wk):
        q, k, v = qkv.split([4, 2, 2], -2)
        q, *gate = q.unflatten(-2, (2, 2)).unbind(-2) if gated else [q]
        q, k = formula(normalised(q, wq), cos, sin), formula(normalised(k, wk), cos, sin)
        return q, k, normalised(v, 0) if values else v * 1, *(x * 1 for x in gate)

    assert_accurate(
        lambda qkv, wq, wk: split_and_rope(qkv, cos, sin, 2, HeadNorm(wq, wk, 1e-3, 1.0, values), gated)[: 3 + gated],
        apart,
        torch.randn(1, 70, 8, 24, device=device, dtype=dtype),
        *torch.randn(2, 24, device=device, dtype=dtype),
    )


@pytest.mark.parametrize(("shape", "message"), [((5, 10), "even last dimension up to 8"), ((4, 8), "broadcasts to")])
def test_wrong_tables_are_named(shape, message):
    with pytest.raises(ValueError, match=f"cos: expected .*{message}"):
        ops.rope(torch.zeros(5, 2, 8), torch.zeros(shape), torch.zeros(shape))
