"""What goes into a graph and what comes out. Here a replay runs the work again; test_gpu.py has real graphs."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import areno
from areno.data.batch import collate
from areno.data.prefixes import Sharing
from areno.models.conformance import tiny_model
from areno.trainer import graphs
from areno.trainer.memory import filler
from areno.trainer.scorer import Scorer
from tests.trees import forked_rows


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_a_replay_takes_every_input_and_gives_every_score_and_gradient(family, device, monkeypatch):
    """The second family shares the prefix of its two rows."""
    model = tiny_model(family, lora=True, output_router_logits=True)
    areno.patch(model)
    scorer = Scorer(model, torch.float32, areno.Needs(entropy=True))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    layout = {} if family == "qwen3_moe" else {"sharing": Sharing(1, reach=3), "tile_count": 4}
    blank, batch = (
        scorer.collate(rows, length=32, target_count=32, **layout).to(device)
        for rows in ([filler(20)], forked_rows((0, 0, 9), (0, 5, 15)))
    )

    def results(scores):
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        (scores.logprobs.exp().sum() + 2 * scores.entropy.sum() + 3 * scores.auxiliary_loss).backward()
        return scores, [weight.grad for weight in weights]

    expected, outputs = results(scorer(batch)), []

    def capture(work, pool):
        def forward():
            outputs.append(work())
            graph.output.copy_(outputs[-1].detach())

        if work.__name__ == "forward":
            return SimpleNamespace(replay=forward), work()
        return SimpleNamespace(replay=lambda: graphs._add_gradients(scorer, outputs[-1], graph.upstream)), None

    monkeypatch.setattr(graphs, "_capture", capture)
    graph = graphs._Graph(scorer, blank, None)
    torch.testing.assert_close(results(graph(batch)), expected)


@pytest.mark.parametrize("when", ["never", "once", "evaluation", "backward"])
def test_a_wait_of_the_host_is_found_if_it_comes_in_every_pass(when, device, monkeypatch):
    def wait(x):
        waits.append(x.sum().item() if x.is_cuda else warnings.warn("called a synchronizing operation", stacklevel=1))

    def hook(module, inputs, output):
        if (when == "once" and not waits) or (when == "evaluation" and not module.training):
            wait(output)
        if when == "backward" and output.requires_grad:
            output.register_hook(wait)

    if device.type == "cpu":  # which has no waits, so the test gives torch's warning itself
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    model, waits = tiny_model("llama", lora=True), []
    areno.patch(model)
    model.get_base_model().model.norm.register_forward_hook(hook)
    place = graphs.host_read(Scorer(model, torch.float32, areno.Needs()), collate([filler(16)]).to(device))
    assert place is None if when in ("never", "once") else place.startswith("trainer/test_graphs.py:")
    assert bool(waits) == (when != "never")
