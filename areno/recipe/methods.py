"""What the rest of areno knows of a training method: one record each. The loss is in its objective.

To bundle a method, write its record here and its objective in `areno/objectives`, and name it in `Recipe.method`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from areno.errors import InputError
from areno.recipe import user_code

if TYPE_CHECKING:
    from areno.recipe.schema import Environment, Recipe, Reward, Teacher


class Layout(NamedTuple):
    """The parts that a row's columns play. `areno.data.layouts` knows the column names of each."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


CONTEXT = ("system", "tools", "chat_template_kwargs")
QUESTION = (*CONTEXT, "history", "input")

TOKENS = Layout(("input_ids",), ("labels",))
TEXT = Layout(("text",))
LABELLED = Layout(("text", "label"))
CHAT = Layout(("messages",), CONTEXT)
PROMPT = Layout(("prompt",), QUESTION)
RESPONSE = Layout(("prompt", "response"), QUESTION)
PREFERENCE = Layout(("chosen", "rejected"), ("prompt", *QUESTION))
CHAT_PREFERENCE = Layout(("messages", "chosen", "rejected"), CONTEXT)
JUDGED = Layout(("prompt", "response", "label"), QUESTION)
CHAT_JUDGED = Layout(("messages", "label"), CONTEXT)


@dataclass(frozen=True)
class RowForm:
    """Which rows a method takes, and what it makes of each."""

    layouts: tuple[Layout, ...]
    """In order of precedence."""
    usual_parts: tuple[str, ...]
    """What to suggest for `data.columns` when no layout fits."""
    sequences: tuple[Literal["conversation", "chosen", "rejected", "judged", "prompt"], ...]
    """The sides of a row. `areno.data.outcomes` renders each kind as one token sequence or several."""
    cannot: tuple[str, ...] = ()
    """The values of `data.overlong` that would spoil such a row."""
    keeps_fields: bool = False
    """Whether the row's columns stay with it, as `Row.fields`."""

    @property
    def has_answers(self) -> bool:
        """Whether the data gives the trained tokens. Otherwise the model has to write them."""
        return "prompt" not in self.sequences


EXAMPLES = RowForm(
    (TOKENS, CHAT_PREFERENCE, CHAT, RESPONSE, PREFERENCE, LABELLED, TEXT), ("prompt", "response"), ("conversation",)
)
PAIRS = RowForm(
    (CHAT_PREFERENCE, PREFERENCE), ("prompt", "chosen", "rejected"), ("chosen", "rejected"), cannot=("split",)
)
JUDGEMENTS = RowForm(
    (JUDGED, CHAT_JUDGED), ("prompt", "response", "label"), ("judged",), cannot=("split",), keeps_fields=True
)
PROMPTS = RowForm(
    (CHAT, RESPONSE, PROMPT, PREFERENCE), ("prompt",), ("prompt",), cannot=("split", "truncate"), keeps_fields=True
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Method:
    """A method under the settings of one recipe."""

    name: str
    objective: Callable[[], Any]
    """Gives the subclass of `Objective`. That imports torch, so it is put off until it is needed."""
    rows: RowForm
    lr: tuple[float, float] = (2e-4, 2e-5)
    """The default learning rate: with LoRA, and for all weights."""
    splits_rows: bool = False
    """Whether its objective lets a row's sequences go into different micro-batches. This sizes the memory plan."""
    completions: int = 1
    """How many rows a step trains on for each row of the data. With `new_tokens`, this sizes the memory plan."""
    new_tokens: int = 0
    """The most tokens that the model writes after a row's prompt."""
    rewards: Sequence[Reward] = ()
    """What those completions are scored by."""
    environment: Environment | None = None
    """Whose tools the model calls while it writes them."""
    max_turns: int = 1
    frozen_models: Sequence[Teacher] = ()
    """Those that its objective loads beside the one that trains. They count in the memory estimate."""
    takes_images: bool = False
    """Whether every pass that its objective makes gets the rows' images."""
    best: str = "eval_loss"
    """The metric that picks best/ by default."""
    purpose: str = ""
    """The reason that `areno init` gives for choosing it."""
    most_epochs: int = 3
    """What `areno init` sets for a small data set."""

    @property
    def calls_tools(self) -> bool:
        """Whether the model learns to write tool calls that its rows' tokens do not have."""
        return self.environment is not None or any(reward.name == "tool_call" for reward in self.rewards)

    def check(self, recipe: Recipe) -> None:
        if recipe.data.overlong in self.rows.cannot:
            raise InputError(f"data.overlong: {self.name} cannot {recipe.data.overlong} a row; use `drop`")


def sft(recipe: Recipe) -> Method:
    return Method(
        name="sft",
        takes_images=True,
        objective=_bundled("sft:SFT"),
        rows=EXAMPLES,
        splits_rows=True,
        purpose="learn from examples",
    )


def dpo(recipe: Recipe) -> Method:
    return Method(
        name="dpo",
        objective=_bundled("dpo:DPO"),
        rows=PAIRS,
        takes_images=True,
        lr=(2e-5, 1e-6),
        purpose="the data holds preference pairs",
        most_epochs=1,
    )


def kto(recipe: Recipe) -> Method:
    if recipe.train.batch_size < 2:
        raise InputError("train.batch_size: kto compares each row with the others of its step, so it needs at least 2")
    return Method(
        name="kto",
        objective=_bundled("kto:KTO"),
        rows=JUDGEMENTS,
        takes_images=True,
        lr=(2e-5, 1e-6),
        purpose="the data marks each answer good or bad",
        most_epochs=1,
    )


def grpo(recipe: Recipe) -> Method:
    if not (recipe.grpo.rewards or recipe.grpo.environment):
        raise InputError("method: grpo needs a reward; add one, such as `grpo: {rewards: final_number}`")
    return Method(
        name="grpo",
        objective=_bundled("grpo:GRPO"),
        rows=PROMPTS,
        takes_images=not recipe.grpo.environment,
        lr=(2e-5, 1e-6),
        completions=recipe.grpo.group_size,
        new_tokens=recipe.grpo.max_new_tokens,
        rewards=recipe.grpo.rewards,
        environment=recipe.grpo.environment,
        max_turns=recipe.grpo.max_turns,
        best="eval_reward",
    )


def distill(recipe: Recipe) -> Method:
    settings = recipe.distill
    if not settings.teacher:
        raise InputError("method: distill needs a model to learn from; add `distill: {teacher: NAME}`")
    return Method(
        name="distill",
        objective=_bundled("distill:Distill"),
        rows=PROMPTS if settings.on_policy else EXAMPLES,
        splits_rows=not settings.on_policy,
        new_tokens=settings.max_new_tokens if settings.on_policy else 0,
        frozen_models=[settings.teacher],
    )


METHODS: dict[str, Callable[[Recipe], Method]] = {"sft": sft, "dpo": dpo, "kto": kto, "grpo": grpo, "distill": distill}

_TAKES = {"examples": EXAMPLES, "pairs": PAIRS}


def method_of(recipe: Recipe) -> Method:
    """The recipe's method. For `FILE.py:CLASS`, this runs the file."""
    if recipe.method in METHODS:
        return METHODS[recipe.method](recipe)
    path, _, name = recipe.method.rpartition(":")
    defined = _definitions(path, Path(path).read_bytes() if Path(path).is_file() else b"")
    own = user_code.pick(defined, path, name, "class", inspect.isclass)
    if not hasattr(own, "takes"):
        raise InputError(f"method: {name} in {path} must be a subclass of areno.Objective.")
    if not isinstance(own.takes, str) or own.takes not in _TAKES:
        raise InputError(f"method: {name}.takes must be {' or '.join(map(repr, _TAKES))}, not {own.takes!r}.")
    rows = replace(_TAKES[own.takes], keeps_fields=True)
    method = Method(name=name, objective=lambda: own, rows=rows, takes_images=True)
    method.check(recipe)
    return method


def _bundled(name: str) -> Callable[[], Any]:
    return lambda: resolve_name(f"areno.objectives.{name}")


@lru_cache(maxsize=1)
def _definitions(path: str, content: bytes) -> dict[str, Any]:
    """The file runs once, and again when its `content` has changed, as it does between a notebook's cells."""
    return user_code.run_file(path, "method")
