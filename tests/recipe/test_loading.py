import re
from pathlib import Path

import pytest

from areno.errors import InputError
from areno.recipe import bundled_recipes, load_recipe, write_recipe
from areno.recipe.keys import dotted_keys, key_schema
from scripts import recipe_reference

LEAST = "model: org/name\ndata:\n  train: café.jsonl\n"
FULL = LEAST + "  eval: 0.05\n  packing: false\ntrain:\n  lr: 1e-4\n  schedule: linear\n  batch_size: 8\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads from recipes/my.yaml, with the working directory elsewhere."""
    for folder in ("recipes", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def load(content, *overrides):
        (tmp_path / "recipes/my.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(tmp_path / "recipes/my.yaml", overrides)

    return load


def test_model_and_data_are_enough(load):
    recipe = load(LEAST)
    assert (recipe.model.name, recipe.method, recipe.lora.rank) == ("org/name", "sft", 16)
    assert (recipe.train.lr, recipe.output) == (2e-4, Path("runs/my"))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + FULL.replace("\n", "\r\n"),
        FULL.encode("utf-16"),
        FULL.encode("cp1252"),
        FULL.replace("  ", "\t"),
        FULL.replace(" ", "\u00a0"),
        f"```yaml\n{FULL}```\n",
        FULL.replace("batch_size", "Batch-Size").replace("linear", "Linear").replace("false", "No"),
        FULL.replace("1e-4", "'0.0001'").replace("0.05", '"0.05"'),
        FULL + "lora:\n  # rank: 8\n",
        FULL.replace("  lr: 1e-4\n", "  <<: {lr: 1e-4, batch_size: 2}\n"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_typed(load, content):
    recipe = load(content)
    assert recipe == load(FULL)
    assert (recipe.train.lr, recipe.data.eval, recipe.data.packing) == (1e-4, 0.05, False)


def test_paths_are_relative_to_where_they_were_written(load, tmp_path):
    (tmp_path / "recipes/local").mkdir()
    text = "model: local\nmethod: grpo\ndata: sub\\a.csv\ngrpo: {rewards: r.py:score}\noutput: out"
    recipe = load(text, "data.eval=*.csv")
    assert recipe.model.name == f"{tmp_path}/recipes/local"
    assert recipe.data.train[0].path == f"{tmp_path}/recipes/sub/a.csv"
    assert recipe.grpo.rewards[0].name == f"{tmp_path}/recipes/r.py:score"
    assert recipe.data.eval[0].path == f"{tmp_path}/work/*.csv"
    assert recipe.output == Path("out")


def test_overrides_reach_into_short_forms_and_lists(load):
    overrides = ["model.dtype=float16", "data.train.weight=2", "lora.targets=q_proj,v_proj", "model.config.N=1e-3"]
    recipe = load(LEAST + "lora: false", *overrides, "output=a: b #c")
    assert (recipe.model.name, recipe.model.dtype, recipe.model.config) == ("org/name", "float16", {"N": 0.001})
    assert (recipe.data.train[0].weight, recipe.lora.targets) == (2, ["q_proj", "v_proj"])
    assert recipe.output == Path("a: b #c")
    assert [
        source.weight for source in load(LEAST, "data.train=[a, {path: b}]", "data.train.1.weight=3").data.train
    ] == [1, 3]


def test_an_override_of_epochs_is_not_hidden_by_the_files_steps(load):
    text = LEAST + "train: {steps: 5, batch_size: 4}"
    assert load(text).train.total_steps(10) == 5
    assert load(text, "train.epochs=3").train.total_steps(10) == 9
    assert load(text, "train.steps=7", "train.epochs=3").train.total_steps(10) == 7


@pytest.mark.parametrize(("warmup", "steps"), [("0.07", 7), ("0.001", 1), ("1", 1), ("20", 20), ("0", 0)])
def test_warmup_is_a_fraction_or_a_number_of_steps(load, warmup, steps):
    assert load(LEAST, f"train.warmup={warmup}").train.warmup_steps(100) == steps


def test_the_default_learning_rate_suits_what_is_trained(load):
    assert [load(LEAST, override).train.lr for override in ("lora=false", "method=dpo")] == [2e-5, 2e-5]
    assert load(LEAST, "lora=false", "train.lr=2e-4").train.lr == 2e-4


def test_a_tilde_in_output_is_the_home_folder(load):
    assert load(LEAST + "output: ~/runs/a").output == load(LEAST, "output=~/runs/a").output == Path.home() / "runs/a"


def test_a_mapping_is_not_changed():
    mapping = {"model": "name", "data": {"train": "a"}}
    assert load_recipe(mapping, ["data.max_length=8"]).data.max_length == 8
    assert mapping == {"model": "name", "data": {"train": "a"}}


def test_a_written_recipe_loads_equal_from_anywhere(load, tmp_path):
    overrides = ["model.revision='007'", "model.added_tokens=['<a>', 'no', ' é ']", "model.config={a: null, B: [1e-9]}"]
    for recipe in [load(FULL, *overrides), load(LEAST, "lora=false"), *map(load_recipe, bundled_recipes())]:
        write_recipe(recipe, tmp_path / "resolved.yaml")
        assert load_recipe(tmp_path / "resolved.yaml") == recipe


LAUGHS = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{f'*{before}, ' * 9}]\n" for before, name in zip("abcdefghijk", "bcdefghijkl", strict=True)
)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("trian: {}", ":4: trian: unknown key. Did you mean `train`?"),
        ("  max_lenght: 8", ":4: data.max_lenght: unknown key. Did you mean `max_length`?"),
        ("learning_rate: 1", ":4: learning_rate: unknown key. Did you mean `lr`, indented under `train`?"),
        ("train.lr: 1", ":4: train.lr: unknown key. Did you mean `lr`, indented under `train`?"),
        ("model: other", ":4: `model` is already set on line 1"),
        ("train:\n  lr: 0,1", ":5: train.lr: expected a number ≥ 0, not '0,1'. Write a number like"),
        ("train:\n  lr: .nan", ":5: train.lr: expected a number ≥ 0"),
        ("train:\n  epochs: true", ":5: train.epochs: expected a number > 0, not True"),
        ("train: {schedule: cosin}", "`cosine`, `linear` or `constant`, not 'cosin'. Did you mean `cosine`?"),
        ("train: {betas: [0.9, 1]}", ":4: train.betas: expected two numbers"),
        ("train: {betas: [0.9, 0.95], optimizer: sgd}", ":4: train.betas: `optimizer: sgd` has no betas"),
        ("train: {min_lr: 0.1}", ":4: train.min_lr: 0.1 is above the peak, train.lr, of 0.0002"),
        ("lora:\n  rank: 0", ":5: lora.rank: expected a whole number > 0, not 0"),
        ("  eval:\n  - a\n  - {path: b, wieght: 2}", ":6: data.eval.1.wieght: unknown key. Did you mean `weight`?"),
        ("  eval: {path: a, encoding: ansi1}", ":4: data.eval.encoding: 'ansi1' is no known encoding"),
        ("method: grpo", ":4: method: grpo needs a reward"),
        ("  overlong: split\nmethod: dpo", ":4: data.overlong: dpo cannot split a row"),
        ("train:\n\tlr: 1", "Use spaces, not tabs"),
        ("train: {lr: 1\noutput: x", ":4: not valid YAML"),
        ("output: !!python/name:os.getcwd ''", ":4: the tag"),
        ("a: &a [*a]", ":4: nests deeper than the limit"),
        ("a: " + "[" * 5000, "nests deeper than the limit"),
        (LAUGHS, "its aliases expand to more than the limit"),
        ("#" * 300_000, "longer than a recipe's limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_told_with_its_line_and_remedy(load, more, message):
    with pytest.raises(InputError, match=r"(?s)^\S+my.yaml.*" + re.escape(message)):
        load(LEAST + more)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr", "train.lr: an override is written key=value"),
        ("train.lr=fast", "train.lr=fast: train.lr: expected a number"),
        ("trian.lr=1", "trian.lr=1: trian: unknown key"),
        ("data={eval: a}", "data={eval: a}: data.train: is missing"),
    ],
)
def test_a_mistake_in_an_override_blames_the_override(load, override, message):
    with pytest.raises(InputError, match="^" + re.escape(message)):
        load(FULL, override)


def test_settings_of_another_method_get_a_warning(load, caplog):
    load(LEAST + "dpo: {beta: 0.5}")
    assert "my.yaml:4: `dpo` has no effect" in caplog.text


def test_a_missing_recipe_names_the_nearest():
    with pytest.raises(InputError, match=r"no such recipe. Did you mean quickstart\?"):
        load_recipe("quikstart")


def test_every_key_is_described():
    assert [dotted for dotted, section, name in dotted_keys() if "description" not in key_schema(section, name)] == []


def test_the_json_schema_and_the_reference_are_current():
    for path, text in recipe_reference.files().items():
        assert path.read_text(encoding="utf-8") == text, "run `python scripts/recipe_reference.py`"
