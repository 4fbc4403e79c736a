"""`areno chat`."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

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
    base: Base = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image for the first question. Repeat it for several.")
    ] = None,
) -> None:
    """Talk to a tuned model."""
    from areno.inference.chat import Chat
    from areno.trainer.reopen import saved_model

    with saved_model(run, base) as saved:
        conversation = Chat(
            saved, system=system, temperature=temperature, max_new_tokens=max_new_tokens, images=image or ()
        )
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
