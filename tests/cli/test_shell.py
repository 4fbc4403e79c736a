import subprocess
import sys

import pytest

from areno import ops
from areno.cli import COMMANDS
from areno.ops import self_check
from areno.recipe import bundled_recipes
from tests.cli.shell import areno


def test_help_lists_every_command_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "areno", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert all(f"\n  {command} " in done.stdout for command in COMMANDS)
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "rich", "pyarrow", "jinja2"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_refuses_an_unknown_option(command):
    assert areno(command, "--help").status == 0
    assert areno(command, "--no-such-option").status == 2


@pytest.mark.parametrize("arguments", [["report"], ["eval"], ["chat"], ["export", "--to", "out"], ["recipes"]])
def test_a_mistake_gives_status_2_and_one_line_that_names_it(arguments, tmp_path):
    status, out, err = areno(*arguments, tmp_path / "absent")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert "absent" in err


def test_recipes_lists_each_with_its_purpose_and_prints_one():
    lines = areno("recipes").out.splitlines()
    purposes = dict(line.split(maxsplit=1) for line in lines[: lines.index("")])
    assert list(purposes) == list(bundled_recipes())
    assert areno("recipes", "quickstart").out.startswith(f"# {purposes['quickstart']}\n")


def test_doctor_runs_every_public_op(backend):
    status, out, _ = areno("doctor")
    assert status == 0, out
    assert ("Triton kernels on" in out) == (backend == "triton")
    assert ("none: they need an NVIDIA GPU" in out or "none: ARENO_BACKEND is torch" in out) == (backend == "torch")
    passed = {line.split()[0] for line in out.splitlines() if line.endswith(" ok")}
    assert passed >= {name for name in ops.__all__ if not name.startswith("ssd_")}  # stages, which ssd stands for


def test_doctor_fails_on_a_kernel_that_is_wrong_or_does_not_compile(monkeypatch):
    def wrong_gradient(x):
        return x.sin() if x.element_size() == 8 else x.sin().detach() + x - x.detach()

    def broken(x):
        raise OSError("no C compiler")

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(self_check, "CASES", {"wrong": (wrong_gradient, (8,)), "broken": (broken, (8,))})
    status, out, _ = areno("doctor")
    assert status == 1
    assert "differs from its reference" in out
    assert "no C compiler" in out
    assert "the C compiler no-such-compiler does not run" in out
