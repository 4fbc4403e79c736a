"""The typed recipe: what a run is, read from YAML and checked before anything loads."""

from areno.recipe.loading import bundled_recipes, load_recipe, write_recipe
from areno.recipe.schema import Recipe

__all__ = ["Recipe", "bundled_recipes", "load_recipe", "write_recipe"]
