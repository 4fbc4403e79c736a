"""Every pair of settings works, or is refused at once.

A seeded search finds a few recipes that together hold each pair of values in `SWITCHES`. A refused recipe would hide
its other pairs, so the search avoids those in `REFUSED`, which are tried on their own. `ARENO_TEST_SEED` gives other
recipes, and so other triples.
"""

import json
import os
import random
import re
import shutil
from itertools import combinations, product

import pytest
import torch
from torch.nn.functional import linear

import areno
from areno.layers.fp8 import Fp8Linear
from areno.models.saved import SavedModel
from tests import tiny
from tests.cli.shell import areno as shell
from tests.trainer import runs

FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True, "pad_token_id": None, "head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16},
}
ADAPTERS = {"plain": [], "streams": ["model.hyper_connections=2"]}
TOKENS = ["<new>", "tiger"]  # the vocabulary has the second
METHODS = {
    "sft": [],
    "dpo": ["method=dpo"],
    "kto": ["method=kto", "data.train=judged.jsonl", "data.eval=judged.jsonl"],
    "distill": ["method=distill", "distill={teacher: teacher, max_new_tokens: 2, on_policy: true}"],
    "grpo": ["method=grpo", "grpo={rewards: 'reward.py:letters', group_size: 2, max_new_tokens: 2, kl: 0.1}"],
}
SWITCHES = {
    "model.name": list(FAMILIES),
    "model.dtype": ["float32", "bfloat16", "float16"],
    "model.init": ["pretrained", "random"],
    "model.quantize": ["none", "nf4", "fp8"],
    "model.adapter": [None, *ADAPTERS],
    "model.added_tokens": [None, *TOKENS],
    "model.config": [None, "{hidden_act: relu}"],
    "model.hyper_connections": [None, 2],
    "method": list(METHODS),
    "lora": [None, False],
    "lora.targets": [None, "v_proj,lm_head", "v_proj,embed_tokens"],
    "lora.dropout": [None, 0.1],
    "lora.dora": [None, True],
    "lora.rslora": [None, True],
    "lora.experts": [None, True],
    "data.packing": [True, False],
    "data.train_on": ["assistant", "all"],
    "data.chat_template": [None, "template.jinja"],
    "train.optimizer": ["adamw", "adamw_8bit", "muon", "sgd"],
    "train.checkpointing": [False, True, "offload"],
    "train.micro_batch_tokens": ["auto", 48],
    "train.parallel": ["ddp", "fsdp"],
    "train.samples": [0, 1],
    "train.best": [False, "auto"],
    "train.eval_answers": [0, 1],
    "engine.patch": [True, False],
}
"""The first value of each is the plain one. None leaves the key out."""

PLAIN = {key: values[0] for key, values in SWITCHES.items()}
DORA_ON_A_TIED_HEAD = {"model.name": "qwen3", "lora.targets": "v_proj,lm_head", "lora.dora": True}
REFUSED = [
    *({"model.quantize": kind, "lora": False} for kind in ("nf4", "fp8")),
    {"model.quantize": "fp8", "train.parallel": "fsdp"},
    {"train.optimizer": "muon", "train.parallel": "fsdp"},
    {"model.quantize": "fp8", "lora.dora": True},
    {"method": "distill", "model.added_tokens": "<new>"},
    *({"engine.share_prefixes": True, key: False} for key in ("engine.patch", "data.packing")),
    {"lora.experts": True, "lora.dora": True},
    {"lora.experts": True, "lora.dropout": 0.1},
    *({"lora.experts": True, "model.name": name} for name in ("llama", "qwen3")),
    *({"model.added_tokens": new, "model.adapter": name, "lora": None} for new, name in product(TOKENS, ADAPTERS)),
    *({"model.added_tokens": new, **DORA_ON_A_TIED_HEAD} for new in TOKENS),
]
LORA = [(key, value) for key in SWITCHES if key.startswith("lora.") for value in SWITCHES[key][1:]]
IDLE = [
    {key: value, other: off}
    for key, value in LORA
    for other, off in [("lora", False), *product(["model.adapter"], ADAPTERS)]
]
"""The settings under `lora` mean nothing without a new adapter."""


def pairs_in(case):
    return set(map(frozenset, combinations(case.items(), 2)))


def is_allowed(case):
    return not any(avoided.items() <= case.items() for avoided in REFUSED + IDLE)


def covering_cases(seed):
    """Each case starts from a pair that is still missing, and takes the values that add the most others."""
    rng = random.Random(seed)
    settings = [(key, value) for key in SWITCHES for value in SWITCHES[key]]
    missing = [pair for pair in combinations(settings, 2) if len(dict(pair)) == 2 and is_allowed(dict(pair))]

    def grown(case, wanted):
        for key in rng.sample([key for key in SWITCHES if key not in case], len(SWITCHES) - 2):
            options = [(key, value) for value in rng.sample(SWITCHES[key], len(SWITCHES[key]))]
            if not (options := [option for option in options if is_allowed(case | dict([option]))]):
                return {}
            case.update([max(options, key=lambda new: sum(frozenset([new, old]) in wanted for old in case.items()))])
        return case

    while missing:
        wanted = set(map(frozenset, missing))
        tries = [grown(dict(rng.choice(missing)), wanted) for _ in range(10)]
        best = max(tries, key=lambda case: len(pairs_in(case) & wanted))
        assert best, f"no recipe holds {missing}"
        missing = [pair for pair in missing if not dict(pair).items() <= best.items()]
        yield best


TIED = PLAIN | {"model.name": "qwen3", "model.added_tokens": "<new>"}
CASES = list(covering_cases(int(os.environ.get("ARENO_TEST_SEED", 2))))
# Whether a head is tied decides how its rows are trained, so these go beyond pairs.
CASES += [TIED | {"lora.targets": targets} for targets in ("lm_head", "embed_tokens", "lm_head,embed_tokens")]
# These rows are too short for `auto` to share their prefixes.
CASES += list(filter(is_allowed, (case | {"engine.share_prefixes": True} for case in CASES)))[:2]


def overrides(case):
    named = (
        PLAIN
        | case
        | {"model.adapter": case["model.adapter"] and f"{case['model.name']}-{case['model.adapter']}/final"}
    )
    method = METHODS[named.pop("method")]
    return [f"{key}={value}" for key, value in named.items() if value is not None] + method


def name_of(case):
    return " ".join(
        f"{key.rpartition('.')[2]}={value}" for key, value in (PLAIN | case).items() if value != PLAIN.get(key)
    )


def succeed(*arguments):
    status, out, err = shell(*arguments)
    assert status == 0, err
    return out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of each family with adapters of another rank than the recipe's, and rows that every method takes."""
    folder = tmp_path_factory.mktemp("pairs")
    rows = [{"prompt": f"{word}<new>", "chosen": f"tiger {word}", "rejected": word * 2} for word in tiny.WORDS[:4]]
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    judged = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n < 2} for n, row in enumerate(rows)]
    tiny.write_jsonl(folder / "judged.jsonl", judged)
    (folder / "template.jinja").write_text(
        tiny.CHATML.replace("message.role }}", "message.role }}:").replace("assistant", "assistant:")
    )
    (folder / "reward.py").write_text("def letters(completion, row):\n    return sum(map(ord, completion)) % 97\n")
    train = {"steps": 2, "batch_size": 4, "lr": 0.02, "warmup": 0, "save_every": 1, "samples": 0}
    recipe = {"data": {"train": "rows.jsonl", "eval": "rows.jsonl"}, "lora": {"rank": 4}, "train": train}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    tiny.model_folder(folder / "teacher", num_hidden_layers=1, initializer_range=0.2)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for family, settings in FAMILIES.items():
            tiny.model_folder(folder / family, family, num_hidden_layers=1, **settings)
            for name, own in ADAPTERS.items():
                options = [f"model={family}", "lora.rank=2", "train.steps=1", f"output={family}-{name}"]
                succeed("train", "recipe.yaml", *options, *own)
        yield folder


@torch.no_grad()
def logits(model):
    ids = torch.tensor([[1, 40, len(model.get_input_embeddings().weight) - 1, 300, 77, 2]], device=model.device)
    return model(input_ids=ids).logits.float().cpu()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("case", REFUSED, ids=name_of)
def test_a_pair_that_cannot_work_is_refused_at_once(folder, tmp_path, case):
    for command in ("check", "train"):
        status, _, err = shell(command, "recipe.yaml", *overrides(PLAIN | case), f"output={tmp_path}/run")
        assert (status, any(key.rpartition(".")[2] in err for key in case)) == (2, True), (command, err)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_check_train_resume_eval_and_export_agree(folder, tmp_path, monkeypatch, case):
    run, arguments = tmp_path / "run", ["recipe.yaml", *overrides(case), f"output={tmp_path}/run"]
    counted = re.search(r"([\d,]+) trainable parameters", succeed("check", *arguments))[1]
    succeed("train", *arguments)
    assert counted == f"{runs.record(run)['trainable_parameters']:,}"

    weights, history = runs.weights(run), runs.history(run)
    for later in (run / "final", *run.glob("checkpoints/step-2")):
        shutil.rmtree(later)
    succeed("train", *arguments, "--resume")
    torch.testing.assert_close(runs.weights(run), weights, rtol=0, atol=0)
    assert runs.history(run) == history

    is_exact = case["model.dtype"] == "float32"
    scores = json.loads(succeed("eval", run, "--json", "--answers", 1, "--max-new-tokens", 2))
    if case["method"] == "sft":
        losses = [scores["base"]["loss"], scores["tuned"]["loss"]]
        assert losses == pytest.approx(tiny.metrics(run, "eval_loss"), rel=1e-4 if is_exact else 1e-2)
    # A merged model has the rounded weights, but does not round its activations.
    monkeypatch.setattr(Fp8Linear, "forward", lambda self, x: linear(x, (self.weight.float() * self.scales).to(x)))
    # Quantized weights depend on the dtype that they were rounded from, so such a run is compared in its own.
    dtype = case["model.dtype"] if case["model.quantize"] != "none" else "float32"
    tolerance = max(1e-4, 4 * torch.finfo(getattr(torch, dtype)).eps)
    start, trained = (logits(areno.load(run, dtype=getattr(torch, dtype), tuned=tuned)) for tuned in (False, True))
    assert distance(trained, start) > 1e-3, "nothing was learnt"

    has_streams = case["model.hyper_connections"] or case["model.adapter"] == "streams"
    has_adapter = case["lora"] is None and case["model.init"] == "pretrained"
    for form, options, exists in [("merged", ["--dtype", "float32"], True), ("adapter", [], has_adapter)]:
        status, _, err = shell("export", run, "--to", tmp_path / form, "--format", form, *options)
        assert status == (0 if exists and not has_streams else 2), err
        if status == 0:
            saved = SavedModel.open(str(tmp_path / form))
            saved.recipe.model.dtype = dtype if form == "adapter" else "float32"
            saved.recipe.engine.patch = False  # as `areno.load`, since the fused layers round otherwise
            error = distance(logits(saved.load()), trained)
            assert error < (tolerance if form == "merged" else 1e-4), form


def test_dora_is_refused_where_it_would_divide_by_zero(folder, tmp_path):
    """The embeddings' row of the padding token is zero, and a tied head shares it."""
    model = tiny.model_folder(tmp_path / "model", tie_word_embeddings=True)
    status, _, err = shell("train", "recipe.yaml", f"model={model}", "lora={dora: true, targets: lm_head}")
    assert (status, "lora.dora: lm_head has a row of zeros" in err) == (2, True)


def test_what_an_adapter_brings_counts_as_the_recipes_own(folder, tmp_path):
    first = ["model={name: llama, config: {hidden_act: relu}}", "lora.dora=true", f"output={tmp_path}/first"]
    succeed("train", "recipe.yaml", *first)
    second = ["check", "recipe.yaml", "model=llama", f"model.adapter={tmp_path}/first/final"]
    assert 'put {"hidden_act": "relu"} in model.config' in shell(*second).err
    status, _, err = shell(*second, "model.quantize=fp8")
    assert (status, "not plain LoRA, cannot go with fp8" in err) == (2, True)


@pytest.mark.parametrize("command", ["check", "train"])
def test_an_adapter_of_another_model_is_refused(folder, tmp_path, command):
    model = tiny.model_folder(tmp_path / "wider", num_hidden_layers=1, hidden_size=64)
    status, _, err = shell(command, "recipe.yaml", f"model={model}", "model.adapter=llama-plain/final")
    assert (status, "made for a model of another size" in err) == (2, True), err
