"""Runs `areno ...` inside the test's process, which saves importing torch again."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from areno.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def areno(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Result(stop.value.code, out.getvalue(), err.getvalue())
