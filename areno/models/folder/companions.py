"""The files beside the weights. They are copied, and edited only where training makes them wrong.

To save them through transformers would drop the keys and files that it has no use for, but other tools need.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from areno.data import Encoder
from areno.data.images.processor import Processor
from areno.errors import InputError
from areno.models.folder.source import file_of, other_files
from areno.recipe.schema import Model

GENERATION = "generation_config.json"

_VOCABULARIES = ("tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model")
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")


def write_companions(
    folder: Path, source: Model, config: Any, encoder: Encoder, dtype: torch.dtype, *, keeps_quantized: bool = False
) -> None:
    """Gives `folder` the source's files, in agreement with the `config` and the tokenizer of training."""
    for place, path in other_files(source).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / place)
    before = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    with _editing(folder / "config.json") as stored:
        _apply(stored, before.to_dict(), config.to_dict())
        name = str(dtype).removeprefix("torch.")
        stored["torch_dtype" if "torch_dtype" in stored else "dtype"] = name
        for section in [stored, *(value for key, value in stored.items() if key in before.sub_configs and value)]:
            section |= {key: name for key in ("dtype", "torch_dtype") if section.get(key)}
            if section.get("output_router_logits"):  # it is for training, and `generate` fails with it on
                section["output_router_logits"] = False
            if not keeps_quantized:
                section.pop("quantization_config", None)
    write_generation(folder, source, config, encoder)
    _update_processor(folder, source)
    _update_tokenizer(folder, encoder.tokenizer, source.trust_remote_code)


def write_generation(folder: Path, source: Model | None, config: Any, encoder: Encoder) -> None:
    """The source's settings for generation as they are, which transformers may load and yet refuse to save."""
    ids = {key: getattr(config.get_text_config(), key, None) for key in ("bos_token_id", "eos_token_id")}
    settings = {key: getattr(config, key, None) if value is None else value for key, value in ids.items()}
    with suppress(OSError):
        settings = _read_json(file_of(source, GENERATION)) if source else settings
    settings.pop("_from_model_config", None)  # with it, transformers would take the stop tokens from config.json
    _write_json(folder / GENERATION, settings | stop_tokens(settings.get("eos_token_id"), encoder))


def stop_tokens(before: int | list[int] | None, encoder: Encoder) -> dict[str, Any]:
    """A base model stops only at the end of a text. The tuned one has learnt to end its turn."""
    stops = dict.fromkeys([*encoder.stop_ids, *(before if isinstance(before, list) else [before])])
    return {"eos_token_id": [token for token in stops if token is not None], "pad_token_id": encoder.pad_id}


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library has no class for a full disk
        raise OSError(str(error)) from error


def _apply(stored: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Writes the keys in which two configs differ into the file's mapping."""
    for key, value in after.items():
        if (key in before and value == before[key]) or key.startswith("_") or key == "quantization_config":
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(before.get(key), dict):
            is_flat = key == "text_config" and key not in stored  # as Qwen2.5-VL is published
            _apply(stored if is_flat else stored.setdefault(key, {}), before[key], value)
        else:
            stored[key] = value
            if key == "rope_parameters":  # its older name would take precedence
                stored.pop("rope_scaling", None)


def _update_processor(folder: Path, source: Model) -> None:
    """The image processor's settings have a file of their own or, in newer folders, a section of the processor's."""
    if not source.processor:
        return
    processor = Processor(source).stock
    with _editing(folder / "processor_config.json") as outer, _editing(folder / "preprocessor_config.json") as older:
        for key, value in source.processor.items():
            if hasattr(processor, key):
                outer[key] = value
            if hasattr(processor.image_processor, key):
                for section in filter(None, (outer.get("image_processor"), older)):
                    section[key] = value


def _update_tokenizer(folder: Path, tokenizer: Any, trust_remote_code: bool) -> None:
    copied = None
    with suppress(OSError, ValueError):
        copied = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    template = tokenizer.chat_template
    has_template = copied is not None and copied.chat_template == template
    if copied is None or _traits(copied) != _traits(tokenizer) or not (has_template or isinstance(template, str)):
        is_extended = copied is not None and copied.get_vocab().items() <= tokenizer.get_vocab().items()
        for name in (*_TOKEN_LISTS, *(() if is_extended else _VOCABULARIES)):
            (folder / name).unlink(missing_ok=True)
        save_tokenizer(tokenizer, folder)
        with _editing(folder / "tokenizer_config.json") as stored:  # where llama.cpp looks for added tokens
            added = tokenizer.added_tokens_decoder.items()
            stored["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added}
    elif copied.pad_token != tokenizer.pad_token:
        with _editing(folder / "tokenizer_config.json") as stored:
            stored["pad_token"] = tokenizer.pad_token
    if not has_template and isinstance(template, str):
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            with _editing(folder / name) as stored:  # older places, which some tools read first
                stored |= {"chat_template": template} if "chat_template" in stored else {}


def _traits(tokenizer: Any) -> tuple[Any, ...]:
    tokens = tokenizer.get_vocab(), tokenizer.get_added_vocab()  # a token may be added that the vocabulary has
    return *tokens, tokenizer.bos_token, tokenizer.eos_token, tokenizer(" A 12345 test.\n")["input_ids"]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's mapping, which is empty if there is none. It is written only if it changes."""
    before = _read_json(path) if path.is_file() else {}
    yield (stored := deepcopy(before))
    if stored != before:
        _write_json(path, stored)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"the model's {path.name} is not valid JSON: {error}") from error


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
