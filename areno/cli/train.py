"""`areno train`"""

import os
from typing import Annotated

import typer

from areno.cli.options import Devices, RecipeFile
from areno.errors import InputError
from areno.notices import speaks, tell


def train(
    recipe: RecipeFile,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as train.lr=1e-4.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run that is already there.")] = False,
    devices: Devices = 1,
) -> None:
    """Train as a recipe says."""
    from areno.api import train as train_recipe
    from areno.errors import RunStoppedError
    from areno.recipe import load_recipe
    from areno.trainer.distributed.launch import follow_launcher, launch
    from areno.trainer.stopping import stop_requests

    checked = load_recipe(recipe, overrides or [])
    if devices > 1:
        if "WORLD_SIZE" in os.environ:
            raise InputError("--devices starts the processes itself. Leave it out under torchrun or accelerate launch")
        flags = ["--resume"] * resume + ["--overwrite"] * overwrite
        with stop_requests() as signals:
            raise typer.Exit(launch(devices, ["train", *flags, "--", recipe, *(overrides or [])], signals))

    follow_launcher()
    try:
        train_recipe(checked, resume=resume, overwrite=overwrite)
    except InputError:
        if speaks():
            raise
        raise typer.Exit(2) from None
    except RunStoppedError as stop:
        if speaks():
            tell(stop)
        raise typer.Exit(1) from None

    from areno.trainer.distributed.devices import leave

    leave()
