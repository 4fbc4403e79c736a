"""An Ollama Modelfile. Ollama's templates are Go's, so the chat template is read off sample conversations."""

import json
import re

from areno.data import Encoder
from areno.data.tokenizer import adds_bos

_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "Zq7text"} for role in ("system", "user", "assistant"))


def modelfile(encoder: Encoder, model: str) -> str:
    """Covers a system prompt and alternating turns. Tools are left to llama.cpp, which runs the template itself."""
    stops = encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids)
    lines = [f"FROM ./{model}", f'TEMPLATE """{_template(encoder)}"""', *(f'PARAMETER stop "{stop}"' for stop in stops)]
    return "\n".join(lines) + "\n"


def _template(encoder: Encoder) -> str:
    bos = encoder.tokenizer.bos_token if adds_bos(encoder.tokenizer) else ""  # which Ollama then adds by itself

    def between(*messages: dict[str, str]) -> list[str]:
        """What the chat template writes before, between and after the messages' texts."""
        text = encoder.prompt_text(list(messages)).removeprefix(bos)
        return [_literal(part) for part in text.split(_USER["content"])]

    before_system, after_system, _ = between(_SYSTEM, _USER)
    opening, after_user, after_assistant, asking = between(_USER, _ASSISTANT, _USER)
    return (
        "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening + "{{ end }}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}' + asking + "{{ else }}" + after_user + "{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + after_assistant + "{{ end }}"
        "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """Text that would open an action, or close the Modelfile's quotes, goes into a Go string."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if re.search(r'[{"]', text) else text
