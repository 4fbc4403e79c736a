"""Arguments and options that several commands share."""

from typing import Annotated

import typer

RecipeFile = Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled recipe.")]
RunOrModel = Annotated[
    str, typer.Argument(help="A run folder, its best/ or one of its checkpoints; or a model's folder or hub id.")
]
Base = Annotated[str | None, typer.Option(metavar="MODEL", help="Where the run's base model is, if it has moved.")]
Devices = Annotated[int, typer.Option(min=1, help="Train on this many GPUs, or in this many CPU processes.")]
