"""Each activation kernel's share of the copy bandwidth, at 8192 x 14336 in bf16."""

from functools import partial

import measure
import torch

from areno.ops.activation import Gate
from areno.ops.activation.kernels import launch

ROWS, WIDTH = 8192, 14336
FORMS = ["silu", "sigmoid", "softplus", "gelu", "gelu_tanh", Gate("silu"), Gate("gelu"), Gate("gelu_tanh")]


def main() -> None:
    single, dy, double = (torch.randn(ROWS, n * WIDTH, device="cuda", dtype=torch.bfloat16) for n in (1, 1, 2))
    cases = {}
    for form in FORMS:
        name, x = (f"{form.activation}_and_mul", double) if isinstance(form, Gate) else (form, single)
        forward, backward = partial(launch, x, None, form), partial(launch, x, dy, form)
        cases[name] = [(forward, x.nbytes + forward().nbytes), (backward, x.nbytes + dy.nbytes + backward().nbytes)]
    with measure.alone():
        bandwidth = measure.copy_bandwidth()
        print(f"{torch.cuda.get_device_name()}, copy {bandwidth / 1e9:.2f} TB/s")
        print("| Kernel | Forward | Backward |\n| --- | --- | --- |")
        for name, passes in cases.items():
            shares = [f"{moved / measure.kernel_ms(work) / bandwidth:.0%}" for work, moved in passes]
            print(f"| `{name}` | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
