"""On images, each family trains and answers as in stock transformers with its own processor, one row at a time."""

import pytest
import torch

import areno
from areno.data import load_tokenizer, prepare
from areno.data.images.processor import FAMILIES
from areno.engine import Needs, set_checkpointing
from areno.engine.registry import unwrapped
from areno.engine.wrappers import language_model, set_towers_aside, vision_towers
from areno.inference.generation import generate
from areno.inference.questions import questions
from areno.models.conformance import assert_same
from areno.models.load import trainable_model
from areno.models.vision.tower import tower_of
from areno.recipe import load_recipe
from areno.trainer.scorer import Scorer
from tests.images import seeing
from tests.models.test_wrappers import HostReads

pytestmark = seeing.needs_processor

CASES = {family: (family, {}) for family in FAMILIES}
CASES["gemma4, both ways"] = "gemma4", {"use_bidirectional_attention": "vision"}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {
        name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None
    }


@pytest.mark.parametrize("case", CASES)
def test_ids_loss_gradients_and_answers_are_those_of_stock_transformers(case, tmp_path, monkeypatch, device):
    """The tower has adapters at first, and is then frozen."""
    family, config = CASES[case]
    recipe = load_recipe(seeing.recipe(tmp_path, family, monkeypatch, config=config, lora={"vision": True}))
    tokenizer, stock = load_tokenizer(recipe), seeing.processor(family)
    data = prepare(recipe, tokenizer)
    rows, model = list(data.train), trainable_model(recipe, tokenizer, torch.float32, device)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    scorer = Scorer(model, torch.float32, Needs(summed=True))
    scorer.tower = tower_of(model)

    losses, answers = [], []
    for row, messages in zip(rows, seeing.conversations(tmp_path), strict=True):
        inputs, [sequence] = seeing.stock_inputs(stock, messages).to(device), row.sequences
        assert inputs["input_ids"][0].tolist() == sequence.ids.tolist()
        logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
        losses.append(-logprobs.gather(1, inputs["input_ids"][0, 1:, None])[sequence.trained[1:]].sum())
        prompt = seeing.stock_inputs(stock, messages[:-1], add_generation_prompt=True).to(device)
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        logits = torch.cat(model.eval().generate(**prompt, max_new_tokens=3, **options).logits)
        answers.append(logits.log_softmax(-1).max(-1).values.tolist())
        model.train()
    expected = gradients(model, sum(losses))

    def check(**layout):
        assert_same(gradients(model, -scorer(scorer.collate(rows, **layout).to(device)).logprobs.sum()), expected)

    set_checkpointing(model, True)
    check(packing=False)
    assert not areno.patch(model).skipped
    check()

    in_tower = [name for name in expected if any(f".{path}." in name for path in vision_towers(unwrapped(model)))]
    assert any(expected[name].any() for name in in_tower)
    expected = {name: own for name, own in expected.items() if name not in in_tower}
    set_towers_aside(unwrapped(model))
    set_checkpointing(model, False)
    del unwrapped(model).image_tower
    scorer.tower = tower_of(model)
    check(length=sum(row.token_count for row in rows) + 9, target_count=99)

    asked = [questions(row, data.encoder, 0)[-1] for row in rows]
    prompts, images = [own.ids for own in asked], [own.images for own in asked]
    found = generate(model, prompts, images=images, stop_ids=(), max_new_tokens=3)
    torch.testing.assert_close([own.logprobs for own in found], answers, atol=1e-3, rtol=0)

    # What a CUDA graph needs: the same inputs whatever the rows, and no wait for the host.
    batch, text = (scorer.collate(own, length=1024, target_count=99).to(device) for own in (rows, rows[1:2]))
    assert [(own.shape, own.dtype) for own in batch.tensors()] == [(own.shape, own.dtype) for own in text.tensors()]
    if case not in ("gemma3", "gemma4, both ways"):
        batch = scorer.collate(rows[:1]).to(device)
        with torch.no_grad(), HostReads(language_model(unwrapped(model)).layers) as reads:
            scorer(batch)
        assert not reads.found
