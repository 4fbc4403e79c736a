"""`areno inspect`."""

from typing import Annotated

import typer


def inspect(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    trust_remote_code: Annotated[bool, typer.Option(help="Run the code that comes with the model.")] = False,
) -> None:
    """Show how a model would train: what is fused, what is not and why. Loads no weights."""
    from areno.errors import InputError
    from areno.models.base import load_config
    from areno.models.folder.weights import skeleton
    from areno.models.overview import overview
    from areno.recipe.schema import Model

    config = load_config(Model(name=model, trust_remote_code=trust_remote_code))
    try:
        built = skeleton(config, trust_remote_code)
    except ValueError as error:
        raise InputError(
            f"{model}: transformers builds no causal language model of type {config.model_type}"
        ) from error
    print(overview(built, model))
