"""What areno expects of other libraries' private names. Triton's are tested in tests/ops/test_launch.py."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from areno import compat
from areno.models.conformance import tiny_model
from areno.ops.frozen.fp8_reference import quantize_rows
from tests import tiny

pytestmark = pytest.mark.newest_transformers


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert compat.has_hooks(module)
    assert not compat.has_hooks(module)


def test_addresses_are_those_of_all_weights_and_buffers():
    model = tiny_model("llama", lora=True)
    assert set(compat.addresses(model)) == {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}


def test_checkpointing_is_told_from_other_hooks():
    x, seen = torch.ones(1, requires_grad=True), [compat.is_checkpointing()]
    checkpoint(lambda x: seen.append(compat.is_checkpointing()), x, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        seen.append(compat.is_checkpointing())
    assert seen == [False, True, False]


def test_a_tensors_origin_and_changes_are_known():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    y = Twice.apply(torch.ones(1, requires_grad=True))
    assert (compat.was_made_by(y, Twice), compat.was_made_by(y + 1, Twice)) == (True, False)
    assert compat.base_of(y[None].T) is compat.base_of(y) is y
    assert compat.version_of(y) + 1 == compat.version_of(y.add_(1))


def test_a_fused_optimiser_divides_and_skips_by_itself(device):
    weight, truth = (torch.ones(40, device=device) for _ in range(2))
    fused, plain = torch.optim.AdamW([weight], eps=1.0, fused=True), torch.optim.AdamW([truth], eps=1.0)
    assert (compat.can_skip_on_device(fused), compat.can_skip_on_device(plain)) == (True, False)
    for skip in (False, True, False):
        weight.grad = torch.randn_like(weight)
        truth.grad = weight.grad / 4
        compat.step_on_device(fused, divisor=weight.new_tensor(4), skip=torch.tensor(skip, device=device))
        if not skip:
            plain.step()
        torch.testing.assert_close(weight, truth, rtol=0, atol=5e-7)


def test_the_attentions_name_decides_what_a_model_calls():
    model, ids = tiny.model(), torch.tensor([[3, 4]])
    assert compat.attention_name(model.config) == "sdpa"
    compat.set_attention_name(model.config, "eager")
    assert model(ids, output_attentions=True).attentions[0].shape == (1, 2, 2, 2)
    other = compat.ConfigWithAttention(model.config, "sdpa")
    assert (compat.attention_name(other), other.hidden_size) == ("sdpa", 32)


def test_an_assigned_loss_is_seen():
    model = tiny.model()
    assert compat.assigned_loss(model) is None
    model.loss_function = print
    assert compat.assigned_loss(model) is print


def test_what_the_classes_declare():
    assert compat.decodes_with_fixed_shapes(tiny.model())
    assert not compat.decodes_with_fixed_shapes(tiny_model("falcon_h1"))
    assert compat.kept_in_float32(tiny.model()) == ()
    assert "lm_head" in compat.kept_in_float32(tiny_model("hy_v4"))


@pytest.mark.parametrize(
    ("card", "old_torch", "stream", "platform", "by_row"),
    [
        ((8, 9), True, "side", "linux", False),
        ((8, 9), True, "default", "linux", True),
        ((8, 9), False, "side", "linux", True),
        ((9, 0), True, "side", "linux", True),
        ((8, 9), False, "default", "win32", False),
    ],
)
def test_the_fp8_kernel_that_can_hang_is_avoided(monkeypatch, card, old_torch, stream, platform, by_row):
    monkeypatch.setattr(compat, "_IGNORES_STREAM_ON_ADA", old_torch)
    monkeypatch.setattr(compat, "sys", SimpleNamespace(platform=platform))
    for name, value in {"get_device_capability": card, "current_stream": stream, "default_stream": "default"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert compat._scales_by_row(torch.device("cuda")) == by_row


def test_the_other_fp8_product_gives_the_same(monkeypatch, device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    monkeypatch.setattr(compat, "_scales_by_row", lambda device: False)
    operands = (torch.randn(rows, 64) * torch.logspace(-3, 3, rows)[:, None] for rows in (48, 32))
    (a, a_scales), (b, b_scales) = (quantize_rows(x.to(device), None) for x in operands)
    truth = a.double() @ b.double().T
    found = compat.scaled_mm(a, b, a_scales, b_scales).double() / a_scales / b_scales.T
    assert (found - truth).norm() < 2**-7 * truth.norm()  # three roundings to bfloat16
