"""What an objective gets, against stock transformers' full logits."""

import pytest
import torch

import areno
from areno.engine import Needs, score
from areno.layers.role import role_of
from areno.models.conformance import tiny_model
from areno.ops.attention.documents import Documents


def borders(lengths, device):
    return Documents.from_positions(torch.cat([torch.arange(length, device=device) for length in lengths])[None])


@pytest.mark.parametrize("model_type", ["gemma2", "granite"])
def test_scores_and_their_gradients_are_the_same_fused_or_not(model_type, device):
    model, ids = tiny_model(model_type), torch.randint(3, 512, (1, 38), device=device)
    predictors, targets = torch.tensor([0, 20, 37, 0], device=device), torch.tensor([5, 6, 7, -100], device=device)
    weight = model.get_input_embeddings().weight
    truth = torch.distributions.Categorical(logits=model(ids).logits[0, predictors[:3]].double() / 0.7)
    expected = torch.stack([truth.log_prob(targets[:3]), truth.entropy()]).float()
    (gradient,) = torch.autograd.grad(expected.sum(), weight)

    for _ in ("stock", "fused"):
        needs = Needs(entropy=True, temperature=0.7)
        scores = score(model, {"input_ids": ids}, borders([38], device), predictors, targets, needs)
        found = torch.stack([scores.logprobs, scores.entropy])
        torch.testing.assert_close(found, torch.nn.functional.pad(expected, (0, 1)))
        assert (torch.autograd.grad(found.sum(), weight)[0] - gradient).norm() < 1e-4 * gradient.norm()
        needs = Needs(entropy="detached", temperature=0.7)
        detached = score(model, {"input_ids": ids}, borders([38], device), predictors, targets, needs).entropy
        torch.testing.assert_close(detached, scores.entropy)
        assert not detached.requires_grad
        areno.patch(model)


@pytest.mark.parametrize("model_type", ["gemma2", "granite"])
@torch.no_grad()
def test_float32_logits_are_exact_for_the_trainer_and_the_sampler(model_type, device):
    model, ids = tiny_model(model_type).bfloat16(), torch.randint(3, 512, (1, 38), device=device)
    areno.patch(model)
    config, head, states = model.config, model.get_output_embeddings(), []
    model.model.register_forward_hook(lambda module, inputs, output: states.append(output.last_hidden_state[0]))
    predictors, needs = torch.arange(38, device=device), Needs(temperature=0.7, float32_logits=True)
    scores = score(model, {"input_ids": ids}, borders([38], device), predictors, ids[0], needs)

    truth = states[0].double() @ head.weight.double().T / getattr(config, "logits_scaling", 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        truth = cap * torch.tanh(truth / cap)
    torch.testing.assert_close(scores.logprobs, (truth / 0.7).log_softmax(-1)[predictors, ids[0]].float())
    torch.testing.assert_close(role_of(model).logits(model, states[0]), truth.float())

    head.register_forward_hook(lambda module, inputs, logits: 0 * logits)
    assert not role_of(model).logits(model, states[0]).any()


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "bamba"])
def test_inputs_reach_the_model_unread_and_borders_do_not_come_from_positions(model_type, device):
    """As with images: embeddings in place of ids, and positions that repeat in a document and run on past its end."""
    model, lengths = tiny_model(model_type).eval(), [7, 12]
    embeddings = torch.randn(1, 19, model.config.hidden_size, device=device)
    positions = torch.tensor([[0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 8, 9, 10, 11, 12, 13]], device=device)
    alone = [
        model(inputs_embeds=x, position_ids=p, attention_mask=torch.ones_like(p)).logits[0]
        for x, p in zip(embeddings.split(lengths, 1), positions.split(lengths, 1), strict=True)
    ]
    predictors, targets = torch.arange(19, device=device), torch.randint(512, (19,), device=device)

    areno.patch(model)
    inputs = {"inputs_embeds": embeddings, "position_ids": positions}
    found = score(model, inputs, borders(lengths, device), predictors, targets, Needs()).logprobs
    torch.testing.assert_close(found, torch.cat(alone).log_softmax(-1)[predictors, targets], rtol=1e-4, atol=1e-4)
