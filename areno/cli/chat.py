"""`areno chat`."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from areno.cli.options import Base, RunOrModel
from areno.errors import InputError

log = logging.getLogger(__name__)


def chat(
    run: RunOrModel,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit; - reads it from standard input.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Longest answer.")] = 512,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    tools: Annotated[
        str | None, typer.Option(metavar="FILE.py[:CLASS]", help="An environment, whose tools the model may run.")
    ] = None,
    row: Annotated[str, typer.Option(metavar="JSON", help="Columns for the environment's `reset`.")] = "{}",
    base: Base = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image for the first question. Repeat it for several.")
    ] = None,
) -> None:
    """Talk to a tuned model."""
    from areno.data.messages import unpack
    from areno.inference.chat import Chat
    from areno.rl.chat import ToolChat
    from areno.trainer.reopen import saved_model

    if not isinstance(columns := unpack(row), dict) or (columns and not tools):
        raise InputError("""--row goes with --tools, and takes a JSON object such as '{"item": "lamp"}'.""")
    if tools and image:
        raise InputError("--tools takes text only. Leave out --image.")
    options: dict[str, Any] = {"system": system, "temperature": temperature, "max_new_tokens": max_new_tokens}
    with saved_model(run, base) as saved:
        conversation = (
            ToolChat(saved, tools, columns, **options) if tools else Chat(saved, images=image or (), **options)
        )
        if saved.recipe.grpo.environment and not tools:
            log.info("this run was trained with tools. To run them, add --tools %s", saved.recipe.grpo.environment.name)
    seeds = random.Random(seed)

    def answer(text: str) -> None:
        ended = conversation.reply(text, partial(print, end="", flush=True), seeds.getrandbits(32))
        print(flush=True)
        if not ended:
            log.warning("the answer was cut off, by --max-new-tokens or by the end of the model's context")

    if prompt is not None:
        answer(sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt)
        return
    for line in _lines():
        try:
            if line == "/clear":
                conversation.history.clear()
            else:
                answer(line)
        except KeyboardInterrupt:
            log.info("\nstopped; that turn is forgotten")
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            log.warning("%s. /clear starts a new one", error)


def _lines() -> Iterator[str]:
    """What the user types or pipes in, up to /exit or its end."""
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and recall)
        log.info("/clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while (line := input("\n> " if typed else "").strip()) != "/exit":
            if line:
                yield line
