"""One mHC site beside its peers and the memory floor: 8192 tokens, four streams, bfloat16, forward + backward.

    python scripts/benchmarks/mhc.py [areno] [compile] [liger] [transformers]

The sublayer is the identity, and the streams and all parameters take a gradient. The floor is 74 C bytes a token at
the bandwidth of a plain copy: each of the four passes (pre and post, forward and backward) touches each tensor once.
"eager" is bound by the host where that is slow; "graph" replays the same launches as a CUDA graph, without the host.
"""

import argparse
import json
from collections.abc import Callable

import measure
import torch
from torch import Tensor

from areno.ops import mhc

TOKENS, STREAMS = 8192, 4
Site = tuple[Callable[[Tensor], Tensor], list[Tensor]]


def draw(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
    return (std * torch.randn(shape, device="cuda", dtype=dtype)).requires_grad_()


def areno_site(width: int) -> Site:
    parameters = [draw(24, STREAMS * width, std=0.02), draw(3), draw(24)]

    def site(X: Tensor) -> Tensor:
        u, post, comb = mhc.pre(X, *parameters)
        return mhc.post(u, X, post, comb)

    return site, parameters


def liger_site(width: int) -> Site:
    from liger_kernel.transformers import functional as liger

    parameters = [draw(STREAMS * width, 24, std=0.02, dtype=torch.bfloat16), draw(24), draw(), draw(), draw()]

    def site(X: Tensor) -> Tensor:
        pre, post, comb = liger.liger_mhc_coeffs(X, *parameters)
        return liger.liger_mhc_post_res(X, liger.liger_mhc_pre(X, pre).to(X.dtype), post, comb).to(X.dtype)

    return site, parameters


def transformers_site(width: int) -> Site:
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

    module = stock.DeepseekV4HyperConnection(stock.DeepseekV4Config(hidden_size=width))
    module.load_state_dict({name: draw(*x.shape, std=0.02) for name, x in module.named_parameters()}, assign=True)

    def site(X: Tensor) -> Tensor:
        post, comb, u = module(X)
        return post.to(X.dtype)[..., None] * u[..., None, :] + comb.to(X.dtype).mT @ X

    return site, list(module.parameters())


def compiled_site(width: int) -> Site:
    site, parameters = transformers_site(width)
    return torch.compile(site, dynamic=False), parameters


CONTENDERS = {"areno": areno_site, "compile": compiled_site, "liger": liger_site, "transformers": transformers_site}


def run(contender: str, width: int) -> dict[str, float]:
    site, parameters = CONTENDERS[contender](width)
    X = draw(1, TOKENS, STREAMS, width, dtype=torch.bfloat16)
    upstream = torch.randn_like(X)

    def work() -> None:
        # A model hands over to autograd's thread once a step, not once a site.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(site(X), [X, *parameters], upstream)

    work()
    with measure.alone():
        figures = {"floor_ms": 74 * width * TOKENS / measure.copy_bandwidth(), "eager_ms": measure.kernel_ms(work, 100)}
        figures["MiB"] = measure.extra_bytes(work) / 2**20
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            work()
        figures["graph_ms"] = measure.kernel_ms(graph.replay, 100)
    return figures | {"over_floor": figures["graph_ms"] / figures["floor_ms"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--widths", nargs="+", type=int, default=[4096, 2048, 7168])
    arguments = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for width in arguments.widths:
        for contender in arguments.contenders:
            figures = {name: round(value, 3) for name, value in run(contender, width).items()}
            print(json.dumps({"contender": contender, "C": width, **figures}), flush=True)
