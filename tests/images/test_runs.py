"""Whole runs on images, and what is done with their results."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import areno
from areno.errors import InputError
from areno.models.vision.cache import FeatureCache
from areno.models.vision.tower import Tower
from areno.trainer.graphs import Graphs
from areno.trainer.scorer import Scorer
from tests import tiny
from tests.cli import shell
from tests.images import seeing

pytestmark = seeing.needs_processor


def pairs(folder, **columns):
    """Two rows whose tokens are the same. Only the image tells which answer is right."""
    for number in range(2):
        seeing.picture(number).save(folder / f"{number}.png")
    words = ["red", "blue"]
    return [
        {"image": f"{n}.png", "prompt": "stone?", **{name: words[(n + other) % 2] for name, other in columns.items()}}
        for n in range(2)
    ]


def test_a_run_learns_what_only_the_image_tells_and_its_export_answers_the_same(tmp_path, monkeypatch):
    changes = {"do_image_splitting": False, "max_image_size": {"longest_edge": 4}, "image_seq_len": 1}
    train = {"steps": 30, "batch_size": 2, "lr": 2e-2, "samples": 2}
    rows = pairs(tmp_path, answer=0)
    recipe = seeing.recipe(tmp_path, "idefics3", monkeypatch, rows, model={"processor": changes}, train=train)
    computed, compute = [], Tower._compute
    monkeypatch.setattr(Tower, "_compute", lambda *given: computed.append(given[1]) or compute(*given))
    run = areno.train(recipe)
    assert len(computed) == 2 or torch.cuda.is_available()  # there, an image may come again while it is being kept

    samples = json.loads((run / "samples.json").read_text())
    assert [own["after"] for own in samples] == ["red", "blue"]
    assert (run / "report.html").read_text().count('<img src="data:image/jpeg') == 2
    scores = json.loads(shell.areno("eval", run, "--json").out)
    assert scores["tuned"]["exact_match"] == 1
    assert scores["tuned"]["loss"] == pytest.approx(tiny.metrics(run, "eval_loss")[-1], abs=1e-4)

    assert shell.areno("export", run, "--to", tmp_path / "merged").status == 0
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    processor, losses = AutoProcessor.from_pretrained(tmp_path / "merged"), []
    for row in rows:
        image = tmp_path / row["image"]
        assert shell.areno("chat", run, "--image", image, "--prompt", "stone?").out == row["answer"] + "\n"
        inputs = seeing.stock_inputs(processor, [seeing.said("user", image, "stone?")], add_generation_prompt=True)
        found = model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        assert processor.decode(found.sequences[0, inputs["input_ids"].shape[1] : -1]) == row["answer"]
        losses += (-torch.cat(found.logits).log_softmax(-1).amax(-1)).tolist()
    assert sum(losses) / len(losses) == pytest.approx(scores["tuned"]["loss"], abs=1e-3)


def test_resuming_is_exact_without_the_cached_features_and_notices_a_changed_image(tmp_path, monkeypatch):
    recipe = seeing.recipe(tmp_path, "qwen3_vl", monkeypatch, train={"batch_size": 3, "save_every": 2})
    run = areno.train(recipe)
    losses, record = tiny.metrics(run), json.loads((run / "run.json").read_text())
    for folder in (run / "final", *run.glob("checkpoints/step-4")):
        shutil.rmtree(folder)
    (run / "run.json").write_text(json.dumps(record | {"status": "stopped"}))

    seeing.picture(9).save(tmp_path / "0.png")
    with pytest.raises(InputError, match="an image, the data or the tokenizer has changed"):
        areno.train(recipe, resume=True)
    seeing.picture(0).save(tmp_path / "0.png")
    monkeypatch.setenv("ARENO_CACHE_GB", "0")
    steps = []
    assert tiny.metrics(areno.train(recipe, resume=True, callbacks=steps.append)) == losses
    assert [own["step"] for own in steps if "loss" in own] == [3, 4]


def test_an_adapted_tower_is_saved_and_merged(tmp_path, monkeypatch):
    rows = pairs(tmp_path, answer=0)
    run = areno.train(seeing.recipe(tmp_path, "gemma3", monkeypatch, rows, lora={"vision": True}, train={"steps": 3}))
    assert shell.areno("export", run, "--to", tmp_path / "merged").status == 0
    base, merged = (AutoModelForImageTextToText.from_pretrained(tmp_path / name) for name in ("model", "merged"))
    assert not all(map(torch.equal, base.model.vision_tower.parameters(), merged.model.vision_tower.parameters()))
    losses = []
    for row in rows:
        messages = [seeing.said("user", tmp_path / row["image"], "stone?"), seeing.said("assistant", row["answer"])]
        inputs = seeing.stock_inputs(seeing.processor("gemma3"), messages)
        logits, ids = merged(**inputs).logits[0], inputs["input_ids"][0]
        start = seeing.stock_inputs(seeing.processor("gemma3"), messages[:1], add_generation_prompt=True)[
            "input_ids"
        ].numel()
        losses += torch.nn.functional.cross_entropy(logits[start - 1 : -2], ids[start:-1], reduction="none").tolist()
    assert sum(losses) / len(losses) == pytest.approx(tiny.metrics(run, "eval_loss")[-1], abs=1e-3)

    text = [{"prompt": "red", "response": "blue"}]
    with pytest.raises(InputError, match=r"lora\.vision: no row has an image"):
        areno.train(seeing.recipe(tmp_path, "gemma3", monkeypatch, text, lora={"vision": True}), overwrite=True)


def test_other_settings_start_from_the_same_loss(tmp_path, monkeypatch):
    def first_loss(**own):
        recipe = seeing.recipe(tmp_path, "gemma3", monkeypatch, train={"steps": 1}, data={"eval": None}, **own)
        return tiny.metrics(areno.train(recipe, overwrite=True))[0]

    expected = first_loss()
    assert first_loss(lora=False, engine={"patch": False}) == pytest.approx(expected, rel=1e-4)
    assert first_loss(model={"dtype": "bfloat16"}) == pytest.approx(expected, rel=0.02)
    assert first_loss(model={"quantize": "nf4"}) == pytest.approx(expected, rel=0.1)


def test_dpo_keeps_a_reference_for_each_image(tmp_path, monkeypatch):
    rows = [row | {"chosen": "red", "rejected": "blue"} for row in pairs(tmp_path)]
    run = areno.train(seeing.recipe(tmp_path, "gemma3", monkeypatch, rows, method="dpo", train={"steps": 2}))
    assert tiny.metrics(run, "chosen_reward")[0] == pytest.approx(0, abs=1e-5)
    assert tiny.metrics(run)[0] == pytest.approx(math.log(2), abs=1e-5) and tiny.metrics(run)[1] < 0.69


def test_kto_scores_a_mismatched_answer_after_the_questions_image(tmp_path, monkeypatch):
    rows = [row | {"label": bool(n)} for n, row in enumerate(pairs(tmp_path, completion=0))]
    seen, collate = [], Scorer.collate
    monkeypatch.setattr(Scorer, "collate", lambda self, rows, **how: seen.extend(rows) or collate(self, rows, **how))
    run = areno.train(seeing.recipe(tmp_path, "idefics3", monkeypatch, rows, method="kto", train={"steps": 1}))
    assert tiny.metrics(run) == [pytest.approx(0.5)]
    assert all(len(row.images) == 1 for row in seen if row.line)


def test_grpo_samples_and_trains_on_the_same_images(tmp_path, monkeypatch):
    settings = {"method": "grpo", "grpo": {"group_size": 3, "max_new_tokens": 4}, "data": {"eval": None}}
    recipe = seeing.recipe(tmp_path, "qwen2_5_vl", monkeypatch, train={"steps": 1}, **settings)
    scored, collate = [], Scorer.collate
    monkeypatch.setattr(Scorer, "collate", lambda self, rows, **how: scored.extend(rows) or collate(self, rows, **how))
    run = areno.train(recipe, rewards=[lambda completion, row: sum(map(ord, completion))])
    assert {len(row.images) for row in scored} == {0, 1, 2} and tiny.metrics(run, "sampler_gap")[0] < 1e-4


def test_the_feature_cache_keeps_within_its_bound(tmp_path):
    cache, features = FeatureCache(tmp_path, 100), torch.randn(3, 1, 4, 5, dtype=torch.bfloat16)
    for key, own in enumerate(features):
        cache.put(key, own)
    assert torch.equal(torch.stack([cache.get(0), cache.get(1)]), features[:2]) and cache.get(2) is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma4", "idefics3"])
def test_cuda_graphs_replay_rows_with_images(family, tmp_path, monkeypatch):
    replays, score = [], Graphs.score
    monkeypatch.setattr(Graphs, "score", lambda *a: replays.append(score(*a)) or replays[-1])
    train, losses = {"batch_size": 2, "steps": 6, "lr": 1e-3, "samples": 2}, {}
    for graphs in (False, True):
        settings = {"engine": {"cuda_graphs": graphs}, "output": str(tmp_path / str(graphs)), "train": train}
        run = areno.train(seeing.recipe(tmp_path, family, monkeypatch, model={"dtype": "bfloat16"}, **settings))
        losses[graphs] = tiny.metrics(run) + tiny.metrics(run, "eval_loss")
    assert len(replays) >= 6 and all(replays)
    assert losses[True] == pytest.approx(losses[False], rel=5e-3)
