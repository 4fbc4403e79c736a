"""The example of docs/plugins.md, installed as a package of its own."""

import re
from pathlib import Path

import pytest

from areno.engine.registry import plugins

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"


def block(file):
    """The page's code block whose first line is a comment with this file's name."""
    return re.search(rf"```\w+\n(# {file}\n.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip does."""

    def install(module, source, entry):
        (tmp_path / f"{module}.py").write_text(source)
        record = tmp_path / f"{module}-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[areno.plugins]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.cache_clear()

    yield install
    plugins.cache_clear()


def test_the_example_is_found_and_conforms(install):
    assert "ministral" not in plugins()
    entry = re.search(r'entry-points."areno.plugins"\]\n(.*)', block("pyproject.toml"))[1].replace('"', "")
    install("areno_ministral", block("areno_ministral.py"), entry)
    assert "ministral" in plugins()
    example = {}
    exec(block("test_ministral.py"), example)
    example["test_conformance"]()


def test_a_wrong_plugin_fails_the_check(install):
    install(
        "areno_wrong", block("areno_ministral.py").replace("RMSNorm()", "RMSNorm(offset=1.0)"), "x = areno_wrong:PLUGIN"
    )
    example = {}
    exec(block("test_ministral.py"), example)
    with pytest.raises(AssertionError, match="some modules were skipped"):
        example["test_conformance"]()


def test_a_broken_package_costs_a_warning_and_no_other_plugin(install, caplog):
    install("areno_broken", "raise ImportError('no such thing')", "broken = areno_broken:PLUGIN")
    assert "llama" in plugins()
    assert "the plugin broken (areno_broken:PLUGIN) is left out: no such thing" in caplog.text
