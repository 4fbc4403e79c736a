import json

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

import areno
from areno.inference.generation import Sampler
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives import runs
from tests.ops.test_logprobs import divergences


def distil_by_the_book(student, teacher, steps, *, divergence="forward", temperature=1.0, **others):
    """On stock transformers, with the full logits. A step is a list of (prompt, answer). Gives the losses."""
    student, teacher, losses = student.double(), teacher.double(), []
    optimizer = torch.optim.SGD([weight for weight in student.parameters() if weight.requires_grad], lr=0.05)

    def logits(model, rows):
        parts = [model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for prompt, answer in rows]
        return torch.cat(parts)[:, : tiny.VOCABULARY] / temperature

    for rows in steps:
        loss = divergences(logits(student, rows), logits(teacher, rows).detach(), divergence).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def prompt_and_answer(row):
    tokenizer = tiny.tokenizer(runs.TEMPLATE)
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False)
    return prompt, tokenizer.apply_chat_template(row["messages"], return_dict=False)[len(prompt) :]


@pytest.mark.parametrize(
    ("start", "teacher", "settings"),
    [
        ("adapter", {"model_type": "gemma2", "head_dim": 16, "final_logit_softcapping": 2.0}, {"temperature": 2.0}),
        ("all weights", {"vocab_size": 384}, {"divergence": "reverse", "on_policy": True, "max_new_tokens": 5}),
        ("adapter on the head", {"model_type": "gpt2"}, {"divergence": "jsd", "temperature": 0.7}),
        ("unfused", {}, {}),
    ],
    ids=["capped-teacher", "on-policy-padded-head", "teacher-without-a-plugin", "unfused"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_training_follows_the_formula(tmp_path, monkeypatch, start, teacher, settings):
    sampled, complete = [], Sampler.complete

    def spy(sampler, prompts, **options):
        completions = complete(sampler, prompts, **options)
        if options.get("temperature"):  # the report's answers are greedy
            sampled.append([(prompt, own.ids) for prompt, own in zip(prompts, completions, strict=True)])
        return completions

    monkeypatch.setattr(Sampler, "complete", spy)
    adapter = runs.trained_adapter(tmp_path, ["q_proj", "lm_head"] if "head" in start else "all-linear", dropout=0.0)
    adapter = adapter if "adapter" in start else None
    sections = {"model": {"adapter": str(adapter)}} if adapter else {"lora": False}
    sections |= {"train": runs.TWO_STEPS, "data": {"eval": None}, "engine": {"patch": start != "unfused"}}
    run = areno.train(runs.distill_recipe(tmp_path, settings, teacher, **sections))

    rows = list(map(prompt_and_answer, tiny.conversations()))
    student, steps = runs.stock_model(tmp_path / "model", adapter), sampled or [rows[:4], rows[4:8]]
    losses = distil_by_the_book(student, runs.stock_model(tmp_path / "teacher"), steps, **settings)
    assert tiny.metrics(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert bool(sampled) == ("on_policy" in settings)
    expected = get_peft_model_state_dict(student, save_embedding_layers=False) if adapter else student.state_dict()
    before = load_file(adapter / "adapter_model.safetensors" if adapter else tmp_path / "model" / "model.safetensors")
    actual = {name: weight for name, weight in runs.weights(run).items() if "base_layer" not in name}
    runs.assert_same_weights(actual, expected, before)


@pytest.mark.parametrize(("kind", "beta"), [("forward", 0.0), ("reverse", 1.0), ("jsd", 0.5)])
def test_the_formula_is_trls(kind, beta):
    theirs = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    student, teacher = torch.randn(2, 5, 9)
    torch.testing.assert_close(divergences(student, teacher, kind).mean(), theirs(student, teacher, beta=beta))


@pytest.mark.parametrize("quantize", ["nf4", "fp8"])
def test_a_quantized_teacher_teaches_nearly_the_same(tmp_path, quantize):
    if quantize == "nf4":
        pytest.importorskip("bitsandbytes")
    recipe = runs.distill_recipe(tmp_path, train={"steps": 1}, data={"eval": None})
    (exact,) = tiny.metrics(areno.train(recipe))
    recipe["distill"]["teacher"] = {"name": recipe["distill"]["teacher"], "quantize": quantize}
    (rounded,) = tiny.metrics(areno.train(recipe, overwrite=True))
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.05)


def test_a_teacher_with_an_adapter_is_learnt_and_is_not_needed_afterwards(tmp_path):
    adapter = runs.trained_adapter(tmp_path)
    teacher = {"name": str(tmp_path / "model"), "adapter": str(adapter)}
    run = areno.train(tiny.recipe(tmp_path, method="distill", distill={"teacher": teacher}, train={"steps": 12}))
    before, after = tiny.metrics(run, "eval_loss")
    assert 0 < after < 0.7 * before
    adapter.rename(tmp_path / "gone")
    scores = json.loads(shell("eval", run, "--json", "--answers", "0").out)
    assert scores["tuned"]["loss"] == pytest.approx(tiny.metrics(run, "eval_student_loss")[-1], rel=1e-3)


def test_a_teacher_that_leaks_between_packed_rows_turns_packing_off(tmp_path, caplog):
    teacher = {"model_type": "mamba", "state_size": 4}
    run = areno.train(runs.distill_recipe(tmp_path, {}, teacher, train={"steps": 1}, data={"eval": None}))
    assert not json.loads((run / "run.json").read_text())["plan"]["packing"] and "in the teacher" in caplog.text


def test_resuming_refuses_another_teacher(tmp_path):
    def stop(record):
        if record["step"] == 2:
            raise KeyError

    recipe = runs.distill_recipe(tmp_path, train={"save_every": 1})
    with pytest.raises(KeyError):
        areno.train(recipe, callbacks=[stop])
    tiny.model_folder(tmp_path / "teacher", hidden_size=64, initializer_range=0.05)
    with pytest.raises(areno.InputError, match="the teacher has other weights"):
        areno.train(recipe, resume=True)


def test_check_counts_the_teacher_and_refuses_another_vocabulary(tmp_path):
    file = tmp_path / "recipe.yaml"
    file.write_text(json.dumps(runs.distill_recipe(tmp_path)))
    (tmp_path / "teacher/model.safetensors").unlink()
    config = json.loads((tmp_path / "teacher/config.json").read_text())
    (tmp_path / "teacher/config.json").write_text(json.dumps(config | {"intermediate_size": 2_600_000}))
    assert "weights 4.0 GB" in shell("check", file).out  # 2 layers of 3 x 64 x 2.6 million, in float32

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(tmp_path / "teacher")
    status, _, err = shell("check", file)
    assert status == 2 and "id 320 is '<extra>' in the teacher and missing in the student" in err
    for change, message in [("distill.teacher=./nowhere", "distill.teacher: "), ("distill.teacher=null", "needs a")]:
        assert message in shell("check", file, change).err
