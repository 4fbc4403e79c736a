"""The typed recipe: what a run is, read from YAML and checked before anything loads."""

from areno.recipe.loading import bundled_recipes, load_recipe, write_recipe
from areno.recipe.methods import Method, method_of
from areno.recipe.schema import Recipe

__all__ = ["Method", "Recipe", "bundled_recipes", "load_recipe", "method_of", "write_recipe"]
