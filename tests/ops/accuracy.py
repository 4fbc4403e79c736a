"""The yardstick for kernels: error against a float64 formula, beside eager PyTorch's in the same dtype."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def relative_error(actual, truth):
    truth = truth.detach().double()
    return float((actual.detach().double() - truth).norm() / truth.norm().clamp_min(1e-30))


def outputs_and_gradients(function, inputs):
    """Every output, then the gradient of every floating-point input, under upstream gradients exact in any dtype."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeded = torch.Generator().manual_seed(1)
    upstream = [(torch.randint(-64, 65, y.shape, generator=seeded) / 32).to(y) for y in outputs]
    given = [*inputs, *upstream]
    copies = [x.detach().clone() for x in given]
    gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
    assert all(map(torch.equal, given, copies)), "an input or an upstream gradient was overwritten"
    return [*outputs, *gradients]


def assert_accurate(op, formula, *inputs):
    """`op` is within twice the error of `formula` in the inputs' dtypes, or within rounding of the result."""
    truths = outputs_and_gradients(formula, [x.double() if x.is_floating_point() else x for x in inputs])
    results = zip(outputs_and_gradients(op, inputs), outputs_and_gradients(formula, inputs), truths, strict=True)
    for index, (actual, eager, truth) in enumerate(results):
        assert actual.shape == truth.shape
        allowed = max(2 * relative_error(eager, truth), torch.finfo(actual.dtype).eps / 2, 2e-6)
        error = relative_error(actual, truth)
        assert error <= allowed, f"result {index}: error {error:.2e}, allowed {allowed:.2e}"
