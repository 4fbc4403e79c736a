"""Writes the table of docs/models.md from the bundled plugins. Run it after adding or changing one."""

import pkgutil
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from areno.models.tiny_wrappers import WRAPPERS

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- From here on, scripts/models_reference.py writes this page. -->\n"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in _rows())


def _rows() -> Iterator[list[str]]:
    yield ["`model_type`", "With towers", "What it is", "Fused, beside the loss", "Packing", "CUDA graphs"]
    yield ["---"] * 6
    for found in pkgutil.iter_modules(import_module("areno.plugins").__path__):
        module = import_module(f"areno.plugins.{found.name}")
        plugin = module.PLUGIN
        yield [
            _code(plugin.model_types),
            _code(wrapper for wrapper, (text, _) in WRAPPERS.items() if text in plugin.model_types),
            str(module.__doc__).splitlines()[0],
            ", ".join(sorted({role.name for role in plugin.roles.values()}, key=str.lower)),
            "If no leak" if plugin.needs_masks else "Yes",
            "Yes" if plugin.capturable else "No",
        ]


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
