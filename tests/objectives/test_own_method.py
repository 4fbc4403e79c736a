"""`method: FILE.py:CLASS`, with the examples of docs/methods.md, against the same formulas on stock transformers."""

import json
import re
from pathlib import Path

import pytest
import torch

import areno
from areno.data import load_tokenizer, prepare
from areno.recipe import load_recipe
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives import runs
from tests.trainer.runs import assert_same_result, record

PAGE = (Path(__file__).parents[2] / "docs/methods.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))
ONE_STEP = runs.SGD | {"steps": 1, "batch_size": 24, "lr": 0.1, "micro_batch_tokens": 100}


def careful(folder, **sections):
    (folder / "careful.py").write_text(EXAMPLES["careful.py"])
    for name, count in [("train.jsonl", 24), ("eval.jsonl", 4)]:
        tiny.write_jsonl(folder / name, (row | {"weight": n % 3} for n, row in enumerate(tiny.conversations(count))))
    return tiny.recipe(folder, method=f"{folder}/careful.py:Careful", **sections)


def stock_scores(model, sequence):
    """Of the trained tokens, from the full logits in float64."""
    ids, trained = torch.tensor(sequence.ids).long(), torch.tensor(sequence.trained[1:])
    predictions = torch.distributions.Categorical(logits=model(ids[None]).logits[0, :-1][trained].double())
    return predictions.log_prob(ids[1:][trained]), predictions.entropy()


def assert_one_step_on(loss_of, recipe):
    run, model, checked = areno.train(recipe), tiny.model(), load_recipe(recipe)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    loss = loss_of(model, list(prepare(checked, load_tokenizer(checked)).train))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert tiny.metrics(run) == pytest.approx([loss.item()], rel=1e-5)
    runs.assert_same_weights(runs.weights(run), model.state_dict(), start)


def test_the_example_trains_by_its_formula(tmp_path):
    def loss_of(model, rows):
        scores = [stock_scores(model, row.sequences[0]) for row in rows]
        return torch.cat([n % 3 * (-logprobs - 0.1 * entropy) for n, (logprobs, entropy) in enumerate(scores)]).mean()

    assert len(EXAMPLES["careful.py"].splitlines()) <= 30
    assert_one_step_on(loss_of, careful(tmp_path, lora=False, train=ONE_STEP))


def test_the_example_on_pairs_trains_by_its_formula(tmp_path):
    def loss_of(model, rows):
        sums = torch.stack([stock_scores(model, sequence)[0].sum() for row in rows for sequence in row.sequences])
        return (1 - sums[::2] + sums[1::2]).clamp(min=0).mean()

    (tmp_path / "hinge.py").write_text(EXAMPLES["hinge.py"])
    recipe = runs.dpo_recipe(tmp_path, lora=False, train=ONE_STEP)
    assert_one_step_on(loss_of, recipe | {"method": f"{tmp_path}/hinge.py:Hinge"})


@pytest.mark.gpu
def test_the_example_trains_the_same_in_cuda_graphs(tmp_path):
    graphs, eager = (
        areno.train(careful(tmp_path, engine={"cuda_graphs": on}, train=runs.SGD, output=tmp_path / str(on)))
        for on in (True, False)
    )
    assert record(graphs)["plan"]["cuda_graphs"]
    assert_same_result(graphs, eager)


def test_its_run_works_with_the_commands_and_most_of_them_need_no_file(tmp_path):
    recipe, run = tmp_path / "careful.yaml", tmp_path / "run"
    recipe.write_text(json.dumps(careful(tmp_path) | {"method": "careful.py:Careful"}))
    assert shell("check", recipe).status == shell("train", recipe).status == 0
    assert len(tiny.metrics(run, "eval_entropy")) == 2
    assert shell("eval", run, "--answers", 0).status == 0

    (tmp_path / "careful.py").unlink()
    assert "careful.py does not exist" in shell("eval", run).err
    assert shell("report", run).status == shell("export", run, "--to", tmp_path / "merged").status == 0
    card = (tmp_path / "merged/README.md").read_text()
    assert "tags: [areno, Careful]" in card
    assert "careful.py" not in card


def test_check_finds_a_row_that_the_method_refuses(tmp_path):
    recipe = tmp_path / "careful.yaml"
    recipe.write_text(json.dumps(careful(tmp_path)))
    tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.conversations(1))
    status, _, err = shell("check", recipe)
    assert (status, "eval.jsonl:1: the row needs a number" in err) == (2, True)


def returning(value):
    return f"class Mine(areno.Objective):\n def loss(self, rows, batch, scores): return {value}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError: division by zero (mine.py, line 2)"),
        ("class Main(areno.Objective): ...", "has no class 'Mine'. It has: Main."),
        ("class Mine: ...", "must be a subclass of areno.Objective"),
        ("class Mine(areno.Objective): ...", "Mine needs a method `loss(self, rows, batch, scores)`"),
        ("class Mine(areno.Objective): takes = 'triples'", "takes must be 'examples' or 'pairs', not 'triples'"),
        (returning("-scores.logprobs.sum()"), "Mine.loss must return a dict"),
        (returning("{'loss': -scores.logprobs}"), "returned a tensor of shape"),
        (returning("{'loss': 1.0}"), "returned float as 'loss'"),
        (returning("{'loss': scores.logprobs.sum().detach()}"), "does not depend on `scores`"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(f"import areno\n{source}")
    with pytest.raises(areno.InputError, match=re.escape(message)):
        areno.train(tiny.recipe(tmp_path, method=f"{tmp_path}/mine.py:Mine"))
