"""Loading a run's tokenizer, complete with what training needs of it."""

import json
import logging
from pathlib import Path
from typing import Any

from areno.errors import InputError
from areno.recipe import Recipe
from areno.textfile import open_text

log = logging.getLogger(__name__)

# A base model has never seen a chat token, so its template is plain text and the end-of-text token.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def load_tokenizer(recipe: Recipe) -> Any:
    """The model's tokenizer with the recipe's added tokens, a chat template and a pad token."""
    from transformers import AddedToken, AutoTokenizer

    model = recipe.model
    # An adapter that was saved with its tokenizer may know more tokens than its base model.
    own = model.adapter if model.adapter and Path(model.adapter, "tokenizer_config.json").is_file() else None
    name = model.tokenizer or own or model.name
    revision = model.revision if name == model.name else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no tokenizer could be loaded from {name}. Check `model` in the recipe, or name another source as "
            f"`model.tokenizer`. ({' '.join(str(error).split())[:600]})"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer.json. Name a model that has one as `model.tokenizer`.")
    if tokenizer.eos_token is None:
        raise InputError(f"the tokenizer of {name} has no end-of-text token, so a model could never learn to stop.")

    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.added_tokens if token not in known])
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if recipe.data.chat_template:
        with open_text(Path(recipe.data.chat_template)) as file:
            tokenizer.chat_template = file.read()
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(name, revision)
    if not tokenizer.chat_template:
        log.info(f"{name} has no chat template, so conversations are written under '### User:' and '### Assistant:'.")
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + _PLAIN_TEMPLATE
    return tokenizer


def _processors_template(name: str, revision: str | None) -> str | None:
    """Some models with towers keep their chat template where only their processor looks."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, "chat_template.json", revision=revision)
    except OSError:
        return None
    return json.loads(Path(path).read_bytes())["chat_template"] if path else None


def adds_bos(tokenizer: Any) -> bool:
    """Whether plain text starts with the beginning-of-text token."""
    return tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
