"""A frozen linear layer whose weight is stored, and multiplied, in FP8."""

from torch import Tensor, nn

from areno.ops.backend import compute_dtype
from areno.ops.frozen.fp8 import Fp8, quantize_rows
from areno.ops.lora import Projection, lora_linear


class Fp8Linear(nn.Linear):
    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.bias = linear.bias
        values, scales = quantize_rows(linear.weight.detach())
        self.weight = nn.Parameter(values, requires_grad=False)
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return lora_linear(x.to(compute_dtype(x)), Projection(Fp8((self.weight,), (self.scales,)), bias=self.bias))
