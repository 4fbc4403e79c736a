import pytest

import areno
from areno.recipe import load_recipe, method_of
from areno.recipe.methods import METHODS
from areno.recipe.schema import Recipe
from areno.recipe.values import alternatives

START = {"model": "any", "data": "any"}


def test_each_method_that_a_recipe_takes_has_a_record_and_an_objective():
    names = [name for name in alternatives(Recipe.model_fields["method"].annotation) if isinstance(name, str)]
    assert names == list(METHODS)
    for name in names:
        method = method_of(load_recipe(START | {"method": name, "grpo": {"rewards": "valid_json"}, "distill": "any"}))
        assert method.name == name
        assert issubclass(method.objective(), areno.Objective)


def test_a_method_in_a_file_is_run_when_it_is_used_and_again_when_it_has_changed(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("raise SystemExit")
    recipe = load_recipe(START | {"method": f"{file}:Mine"}, ["data.overlong=split"])

    file.write_text("import areno\nclass Mine(areno.Objective): ...")
    assert method_of(recipe).objective() is method_of(recipe).objective()
    file.write_text("import areno\nclass Mine(areno.Objective): takes = 'pairs'")
    with pytest.raises(areno.InputError, match="Mine cannot split a row"):
        method_of(recipe)


@pytest.mark.parametrize("name", ["dop", "mine.py"])
def test_an_unknown_method_is_told_the_forms(name):
    with pytest.raises(areno.InputError, match=r"method: expected `sft`, .* or `FILE\.py:CLASS`"):
        load_recipe(START | {"method": name})
