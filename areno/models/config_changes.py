"""Whether a model can be built with the values in `model.config`, found out before any weight is read."""

from typing import Any

from areno.errors import InputError
from areno.models.folder.weights import skeleton
from areno.recipe.schema import Model


def check_changes(settings: Model, changed: Any, published: Any | None) -> None:
    """`published` is the config that the weights were saved with, if the run starts from any."""
    try:
        shapes = _shapes(changed, settings)
    except Exception as error:  # a model's constructor checks nothing, and fails in whatever way it happens to
        raise InputError(
            f"model.config: no {changed.model_type} model can be built with these values: {error!r}"
        ) from error
    for name, saved in _shapes(published, settings).items() if published else ():
        if shapes.get(name, saved) != saved:
            raise InputError(
                f"model.config: these values give {name} the shape {shapes[name]}, but in {settings.name} it is "
                f"{saved}. Remove the change, or start from random weights with `model.init: random`"
            )
    _check_runs(changed.get_text_config(), settings.config)


def _shapes(config: Any, settings: Model) -> dict[str, list[int]]:
    model = skeleton(config, settings.trust_remote_code)
    return {name: list(weight.shape) for name, weight in model.named_parameters()}


def _check_runs(config: Any, changes: dict[str, Any]) -> None:
    """What a model can be built with, and fails on in its first forward pass."""
    for key, value in changes.items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, int | float) and not 0 <= value <= 1:
            raise InputError(f"model.config.{key}: expected a probability from 0 to 1, not {value}")
    if changes.get("num_hidden_layers", 1) < 1:
        raise InputError("model.config.num_hidden_layers: a model needs at least one layer")
    heads, groups = (getattr(config, f"num_{kind}_heads", None) for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
        raise InputError(f"model.config: num_key_value_heads, {groups}, must divide num_attention_heads, {heads}")
