"""`areno eval` and `areno chat`, on a tiny model that has learnt a few answers by heart."""

import io
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import areno
from areno.inference import chat
from tests import tiny
from tests.cli.shell import areno as shell

ANSWERS = {"red": "12", "green tiger": "naïve 7", "piano": "river 30"}


def rows(answers):
    return [{"prompt": prompt, "response": response} for prompt, response in answers.items()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by-heart")
    for name in ("train.jsonl", "eval.jsonl"):
        tiny.write_jsonl(folder / name, rows(ANSWERS))
    return areno.train(tiny.recipe(folder, lora=False, train={"steps": 60, "samples": 3}))


def scores(*arguments):
    status, out, err = shell("eval", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_eval_repeats_the_runs_first_and_last_eval_loss(run):
    card, logged = scores(run), tiny.metrics(run, "eval_loss")
    assert card["base"]["loss"] == pytest.approx(logged[0], rel=1e-4)
    assert card["tuned"]["loss"] == pytest.approx(logged[-1], rel=1e-3)
    assert card["base"]["perplexity"] == pytest.approx(math.exp(logged[0]), rel=1e-3)
    assert (card["base"]["exact_match"], card["tuned"]["exact_match"], card["tuned"]["cut_off"]) == (0, 1, 0)
    assert "exact match 0.0% 100.0%" in " ".join(shell("eval", run).out.split())


def test_eval_counts_right_answers_in_another_file(run, tmp_path):
    file = tiny.write_jsonl(tmp_path / "other.jsonl", rows(ANSWERS | {"red": "13", "piano": "It is 30."}))
    card = scores(run, "--data", file)
    assert (card["tuned"]["exact_match"], card["tuned"]["final_number"]) == pytest.approx((1 / 3, 2 / 3))
    assert scores(run, "--data", file, "--answers", 1)["tuned"]["final_number"] == 0


def test_eval_of_a_plain_model_on_plain_text_is_transformers_own_loss(run, tmp_path):
    file = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": "red green blue"}])
    ids = torch.tensor([tiny.tokenizer()("red green blue<|im_end|>")["input_ids"]])
    card = scores(run.parent / "model", "--data", file)
    rounding = 1e-3 if torch.cuda.is_available() else 1e-5  # a GPU scores a plain model in bfloat16
    assert card["model"]["loss"] == pytest.approx(tiny.model()(ids, labels=ids).loss.item(), rel=rounding)
    assert card["answered"] == 0
    assert "--data" in shell("eval", run.parent / "model").err


def test_eval_of_preferences_and_rewards(run, tmp_path):
    pairs = [{"prompt": "red", "chosen": "12", "rejected": "13"}, {"prompt": "red", "chosen": "14", "rejected": "12"}]
    start = {"model": {"name": str(run / "final")}, "train": {"steps": 1, "lr": 0}}
    data = {"train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)), "eval": None}
    dpo = areno.train(tiny.recipe(tmp_path, method="dpo", data=data, **start))
    assert scores(dpo, "--data", data["train"])["tuned"]["prefers_chosen"] == 0.5

    grpo = {"rewards": {"name": "exact_match", "weight": 3}, "group_size": 2, "max_new_tokens": 16}
    data["train"] = str(tiny.write_jsonl(tmp_path / "sums.jsonl", rows(ANSWERS | {"red": "13"})))
    rewarded = areno.train(tiny.recipe(tmp_path, method="grpo", data=data, grpo=grpo, **start), overwrite=True)
    assert scores(rewarded, "--data", data["train"])["tuned"]["reward"] == pytest.approx(2)


def test_a_run_keeps_answers_from_before_and_after(run):
    samples = json.loads((run / "samples.json").read_text())
    assert {sample["prompt"]: sample["after"] for sample in samples} == ANSWERS
    assert all(sample["before"] != sample["after"] == sample["reference"] for sample in samples)


def test_chat_prints_the_answer_alone_also_from_a_copy_of_final(run, tmp_path, monkeypatch):
    assert shell("chat", run, "--prompt", "green tiger")[:2] == (0, "naïve 7\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n"))
    assert shell("chat", shutil.copytree(run / "final", tmp_path / "copy"), "--prompt", "-").out == "12\n"
    assert "cut off" in shell("chat", run, "--prompt", "piano", "--max-new-tokens", 1).err


def test_chat_keeps_history_until_it_is_cleared(run, monkeypatch):
    prompts, complete = [], chat.Sampler.complete

    def watched(sampler, batch, **options):
        prompts.extend(batch)
        return complete(sampler, batch, **options)

    monkeypatch.setattr(chat.Sampler, "complete", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n\npiano\n/clear\n<|im_end|>\n/exit\nunread\n"))
    assert shell("chat", run, "--max-new-tokens", 8).status == 0

    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "12"}]
    turns.append({"role": "user", "content": "piano"})
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    assert prompts[1] == tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert [prompt.count(tokenizer.eos_token_id) for prompt in prompts] == [1, 3, 1]


def test_chat_streams_whole_characters(run):
    pieces = []
    chat.Chat(chat.SavedModel.open(str(run)), system=None, temperature=0, max_new_tokens=20).reply(
        "green tiger", pieces.append, seed=0
    )
    assert list(filter(None, pieces)) == list("naïve 7")


def test_chat_samples_by_its_seed_and_refuses_what_fills_the_context(run):
    options = ["--prompt", "stone", "--temperature", 5, "--max-new-tokens", 8, "--seed"]
    first, again, other = (shell("chat", run, *options, seed).out for seed in (1, 1, 2))
    assert first == again != other
    assert shell("chat", run, "--prompt", "x" * 3000).status == 2


def test_a_bare_adapter_loads_from_safetensors_and_never_from_a_pickle(run, tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", rows({"red": "13"}))
    train = {"steps": 20, "schedule": "constant"}
    tuned = areno.train(tiny.recipe(tmp_path, model={"name": str(run / "final")}, train=train))
    adapter = shutil.copytree(tuned / "final", tmp_path / "adapter", ignore=shutil.ignore_patterns("run.json"))
    assert shell("chat", adapter, "--prompt", "red")[:2] == (0, "13\n")  # its base says 12

    weights = adapter / "adapter_model.safetensors"
    torch.save(load_file(weights), adapter / "adapter_model.bin")
    weights.unlink()
    status, _, err = shell("chat", adapter, "--prompt", "red")
    assert status == 2 and "has no adapter_model.safetensors" in err
