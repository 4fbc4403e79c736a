"""Random trees against stock transformers, which takes one sequence at a time."""

import pytest
import torch

import areno
from areno.data.batch import collate
from areno.data.shared_batch import collate_shared
from areno.engine import Needs, set_checkpointing
from areno.engine.registry import plugins
from areno.layers.mixers import delta_net
from areno.models.conformance import assert_same, families, tiny_model
from areno.ops.attention import reference
from areno.ops.delta_rule.branches import delta_rule_along_branches
from areno.trainer.scorer import Scorer
from areno.trainer.sharing import probe, sharing_for
from areno.trainer.sharing.probe import sharing_fault
from tests.trees import forked_rows, random_rows

STOCK_ATTENTION = ("deepseek_v4", "glm5_next", "hy_v4")
FAMILIES = [family for family in families() if family in plugins() and family not in STOCK_ATTENTION]
PROBED = ("gemma4_text", "gpt_oss", "mamba2", "zamba2", "qwen4_exp_text")
"""The probe takes longer than the comparison, so it meets only the layouts that no other test here gives it."""


def results(model, logprobs):
    """Each target has a weight of its own, so that a gradient cannot go to the wrong one."""
    model.zero_grad()
    (logprobs * torch.linspace(-1, 2, len(logprobs), device=logprobs.device)).sum().backward()
    gradients = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
    return {"logprobs": logprobs.detach()} | gradients


def alone(model, rows):
    found = []
    for sequence in (sequence for row in rows for sequence in row.sequences):
        ids = torch.from_numpy(sequence.ids).long().to(model.device)
        logprobs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        found.append(logprobs.gather(1, ids[1:, None])[torch.from_numpy(sequence.trained[1:]), 0])
    return torch.cat(found)


def assert_shares_rightly(model, rows, checkpointing=False, **padding):
    expected = results(model, alone(model, rows))
    areno.patch(model)
    set_checkpointing(model, checkpointing)
    sharing, _ = sharing_for([model], 1)
    batch = collate_shared(rows, sharing, **padding).to(model.device)
    assert batch.token_count < sum(row.token_count for row in rows)
    logprobs = Scorer(model, torch.float32, Needs())(batch).logprobs
    assert not logprobs[batch.target_count :].any()
    assert_same(results(model, logprobs[: batch.target_count]), expected)
    return sharing


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_shares(family):
    seed, changes = FAMILIES.index(family), {"indexer_budget": 256} if family.startswith("qwen4") else {}
    padding = {"length": 320, "target_count": 256, "tile_count": 16} if seed % 2 else {}
    model = tiny_model(family, **changes)
    sharing = assert_shares_rightly(model, random_rows(seed, count=5), checkpointing=seed % 3 == 0, **padding)
    if family in PROBED:
        assert sharing_fault(Scorer(model, torch.float32, Needs()), sharing) is None


@pytest.mark.parametrize("family", STOCK_ATTENTION)
def test_a_family_with_stock_attention_cannot_share(family):
    if family not in families():
        pytest.skip("this transformers does not know it")
    model = tiny_model(family)
    areno.patch(model)
    assert sharing_for([model], 1)[0].longest == 0


@pytest.mark.parametrize(("family", "seed"), [("qwen3_5_text", 100), ("bamba", 101)])
def test_deep_trees_with_adapters(family, seed):
    assert_shares_rightly(tiny_model(family, lora=True), random_rows(seed, count=8, longest=90), seed % 2 == 0)


def test_the_joined_kernels_of_a_delta_net(monkeypatch):
    model = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"], linear_num_value_heads=2)
    rows = forked_rows((0, 0, 12), (0, 7, 5))
    expected = results(model, alone(model, rows))
    areno.patch(model)
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    batch = collate_shared(rows, sharing_for([model], 1)[0], length=20, tile_count=4).to(model.device)
    assert_same(results(model, Scorer(model, torch.float32, Needs())(batch).logprobs), expected)


def test_long_rows_whose_layers_are_recomputed_in_tiles(monkeypatch):
    monkeypatch.setattr("areno.layers.mlp.TILE_TOKENS", 16)
    assert_shares_rightly(tiny_model("llama", lora=True), random_rows(3), checkpointing="offload")


def test_dropout_draws_once_for_a_shared_token_and_again_alike_under_checkpointing(device):
    model, found = tiny_model("llama", attention_dropout=0.5).train(), []
    areno.patch(model)
    batch = collate_shared(forked_rows((0, 0, 9), (0, 6, 4)), sharing_for([model], 1)[0]).to(device)
    for seed, checkpointing in [(0, False), (0, True), (1, False)]:
        torch.manual_seed(seed)
        set_checkpointing(model, checkpointing)
        found.append(results(model, Scorer(model, torch.float32, Needs())(batch).logprobs))
    assert_same(found[1], found[0])
    assert not torch.allclose(found[2]["logprobs"], found[0]["logprobs"])


def test_the_probes_gaps_do_not_grow_with_depth(monkeypatch):
    """Copies of a token round differently. A branch is not to be blamed for how far its own copy has drifted."""
    gaps, compare = {}, probe._Comparison.compare
    monkeypatch.setattr(probe._Comparison, "compare", lambda own, *x: (compare(own, *x), gaps.update(own.gaps))[0])
    model = tiny_model("qwen3_5_text", num_hidden_layers=12, layer_types=["linear_attention", "full_attention"] * 6)
    areno.patch(model.bfloat16())
    assert sharing_fault(Scorer(model, torch.bfloat16, Needs()), sharing_for([model], 1)[0]) is None
    assert max(gap for key, gap in gaps.items() if key.kind == "output") < 0.01


def test_the_probe_computes_in_the_runs_dtype(monkeypatch):
    """Kernels are compiled for each dtype, and all the weights of a full fine-tune may be in float32."""
    model, seen, along_branches = tiny_model("llama"), set(), reference._along_branches
    monkeypatch.setenv("ARENO_BACKEND", "torch")
    monkeypatch.setattr(reference, "_along_branches", lambda *x: seen.add(x[2].dtype) or along_branches(*x))
    areno.patch(model)
    assert sharing_fault(Scorer(model, torch.bfloat16, Needs()), sharing_for([model], 1)[0]) is None
    assert seen == {torch.bfloat16}


def test_a_routers_loss_counts_a_shared_token_for_each_row(device):
    model, rows = tiny_model("qwen3_moe", output_router_logits=True), random_rows(7)
    areno.patch(model)
    scorer, sharing = Scorer(model, torch.float32, Needs()), sharing_for([model], 1)[0]
    batches = collate(rows), collate_shared(rows, sharing, length=256, target_count=256)
    expected, actual = (results(model, -scorer(batch.to(device)).auxiliary_loss[None]) for batch in batches)
    assert_same(actual, expected)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_the_last_layers_mlp_gets_only_the_tokens_that_are_read(family, device):
    model, sizes = tiny_model(family), []
    areno.patch(model)
    for layer in model.model.layers[-2:]:
        layer.mlp.register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].shape[1]))
    rows = forked_rows((0, 0, 30), (0, 30, 5), (0, 30, 6))[1:]
    expected = results(model, alone(model, rows))
    for batch, tokens in [(collate_shared(rows, sharing_for([model], 1)[0]), 30 + 5 + 6), (collate(rows), 35 + 36)]:
        sizes.clear()
        assert_same(results(model, Scorer(model, torch.float32, Needs())(batch.to(device)).logprobs), expected)
        assert sizes == [tokens, 5 + 6]


@pytest.mark.parametrize("fault", ["siblings", "cold convolution", "lost gradient", "positions"])
def test_the_probe_finds(fault, monkeypatch):
    dtype = torch.bfloat16  # whose rounding hides the most
    model = tiny_model({"cold convolution": "lfm2", "lost gradient": "qwen3_5_text"}.get(fault, "llama")).to(dtype)
    areno.patch(model)
    scorer, sharing = Scorer(model, dtype, Needs()), sharing_for([model], 1)[0]
    assert sharing_fault(scorer, sharing) is None
    monkeypatch.setenv("ARENO_BACKEND", "torch")
    if fault == "siblings":
        monkeypatch.setattr(reference, "_along_branches", lambda q, k, v, _, how: reference._attend(q, k, v, None, how))
    elif fault == "cold convolution":
        sharing = sharing._replace(reach=1)
    elif fault == "lost gradient":
        monkeypatch.setattr(delta_net, "delta_rule_along_branches", with_trunks_detached)
    else:
        model.model.rotary_emb.register_forward_pre_hook(with_branches_shifted, with_kwargs=True)
    expected = {"siblings": "into another", "lost gradient": "the gradient of"}.get(fault, "the output of")
    assert expected in sharing_fault(scorer, sharing)


def with_trunks_detached(q, k, v, g, beta, tiles):
    is_trunk = torch.zeros_like(tiles.own)[..., None]
    for first, end in tiles.runs[: tiles.jobs[0, -1]] * tiles.size:
        is_trunk[:, first:end] = True
    return delta_rule_along_branches(q, k.where(~is_trunk, k.detach()), v.where(~is_trunk, v.detach()), g, beta, tiles)


def with_branches_shifted(module, args, kwargs):
    """Positions go on from the token before in the row, unless a document starts."""
    positions = kwargs["position_ids"]
    index = torch.arange(positions.shape[1], device=positions.device)
    return args, {"position_ids": index - (index * (positions == 0)).cummax(1).values}
