"""Whole runs on a template that renders history otherwise than the live turn, against stock transformers."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import areno
from areno.data import prepare
from areno.recipe import load_recipe
from tests import tiny
from tests.cli import shell
from tests.data import styles
from tests.data.styles import TOOLS, calling, chat, prompt_ids, question, trained_spans

TEMPLATE = styles.tokenizer("reasoning").chat_template
CHATS = [chat("red", "green", "blue", "stone river", "cloud", "apple"), chat("tiger", "piano")]


def recipe_for(folder, rows, template=TEMPLATE, **sections):
    if not (folder / "model").exists():
        tiny.model_folder(folder / "model", chat_template=template)
    for name in ("train.jsonl", "eval.jsonl"):
        tiny.write_jsonl(folder / name, rows)
    return tiny.recipe(folder, **sections)


def command(*arguments):
    status, out, err = shell.areno(*arguments)
    assert not status, err
    return out


def answer_logprobs(model, tokenizer, messages):
    """Of each answer's tokens, after the prompt that the tokenizer gives for it with no variable set."""
    for at in range(1, len(messages), 2):
        prompt, ids = prompt_ids(tokenizer, messages[:at]), tokenizer.encode(messages[at]["content"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        yield from logits.double().log_softmax(-1)[range(len(ids)), ids].tolist()


def test_several_sequences_are_one_row_from_check_to_export(tmp_path):
    train = {"steps": None, "epochs": 1, "batch_size": 2, "micro_batch_tokens": 128}
    recipe = recipe_for(tmp_path, [{"messages": own} for own in CHATS], train=train)
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    printed = command("check", path, "--dump", tmp_path / "dump.jsonl")
    assert all(words in printed for words in ("Train: 2 rows", "sequence 3 of 3", "thinking is off in every turn"))
    assert [json.loads(line)["row"] for line in (tmp_path / "dump.jsonl").read_text().splitlines()] == [0, 0, 0, 1]

    run, merged = areno.train(recipe), tmp_path / "merged"
    command("export", run, "--to", merged)
    assert "| Thinking | Off in every turn" in (merged / "README.md").read_text()
    assert not json.loads((run / "final" / "adapter_config.json").read_text())["trainable_token_indices"]
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(run / "final").chat_template

    def loss(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        logprobs = [own for messages in CHATS for own in answer_logprobs(model, tokenizer, messages)]
        return pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-5)

    assert tiny.metrics(run) == [loss(tmp_path / "model")]
    assert tiny.metrics(run, "eval_loss") == [loss(tmp_path / "model"), loss(merged)]


def test_a_side_of_a_pair_is_scored_over_all_its_sequences(tmp_path):
    chosen, rejected = CHATS[0], chat("red", "window", "garden", "silver")
    run = areno.train(recipe_for(tmp_path, [{"chosen": chosen, "rejected": rejected}], method="dpo"))
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    before, after = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), areno.load(run, device="cpu")
    assert tiny.metrics(run)[0] == pytest.approx(math.log(2))
    for name, messages in (("chosen", chosen), ("rejected", rejected)):
        gain = sum(answer_logprobs(after, tokenizer, messages)) - sum(answer_logprobs(before, tokenizer, messages))
        assert tiny.metrics(run, f"eval_{name}_reward")[-1] == pytest.approx(0.1 * gain, rel=1e-3)


def test_the_export_shows_the_tools_that_the_original_template_drops(tmp_path):
    messages = [question("red"), calling("blue")]
    recipe = recipe_for(tmp_path, [{"messages": messages, "tools": TOOLS}], tiny.CHATML, train={"steps": 1})
    command("export", areno.train(recipe), "--to", tmp_path / "merged")
    original, saved = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("model", "merged"))
    [(prompt, _)] = trained_spans(prepare(load_recipe(recipe), original).train[0].sequences)
    assert prompt == prompt_ids(saved, messages[:1], TOOLS)
    assert '"name": "fetch"' in saved.decode(prompt)
    assert prompt_ids(saved, messages[:1]) == prompt_ids(original, messages[:1])


@pytest.mark.parametrize("tied", [False, True])
def test_a_stop_token_that_the_base_never_learnt_gets_a_trained_row(tmp_path, tied):
    """Its row equals those of 20 other tokens, so with the head frozen its probability could never pass 1/21."""
    base, stop = tiny.model(tie_word_embeddings=tied), 2
    with torch.no_grad():
        base.lm_head.weight[-20:] = base.lm_head.weight[stop]
    base.save_pretrained(tmp_path / "model")
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path / "model")
    recipe = recipe_for(tmp_path, [{"messages": CHATS[1]}], train={"steps": 30, "batch_size": 1, "lr": 3e-2})
    command("export", areno.train(recipe), "--to", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    *_, stopping = answer_logprobs(merged, tokenizer, CHATS[1])
    assert math.exp(stopping) > 0.5
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [stop]
