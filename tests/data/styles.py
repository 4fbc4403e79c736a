"""Small chat templates in the styles in use, and tokenizers for them.

Each template marks the assistant's part with transformers' `generation` tag. The encoder gets it without the tags,
and transformers' own mask from the tagged one is the truth to compare with.
"""

import functools
import re
from itertools import groupby

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Starts with BOS, trims, and ends a turn with a token that is not the tokenizer's EOS.
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
    ),
    # Calls the assistant "model", has no system role, and insists that turns alternate.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{% if m.role == 'assistant' %}<turn>model\n{% generation %}{{ m.content | trim }}</turn>{% endgeneration %}"
        "{% else %}<turn>user\n{{ m.content | trim }}</turn>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>model\n{% endif %}"
    ),
    # Has no generation prompt, plain-text markers, and moves the system prompt to the last question.
    "mistral": (
        "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | length %}"
        "{% set seen = namespace(users=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set seen.users = seen.users + 1 %}[INST] "
        "{% if seen.users == last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}{% generation %}{{ ' ' + m.content }}{{ eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    # Keeps reasoning only after the last question, and has tools.
    "reasoning": (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% generation %}"
        "{% if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
        "<think>{{ m.reasoning_content or m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>"
        "{% endif %}{{ m.content.rpartition('</think>')[2] }}"
        "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if thinking is false %}<think></think>{% endif %}"
        "{% endif %}"
    ),
    # Closes the whole conversation with EOS, after the turn's own end.
    "phi3": (
        "{% for m in messages %}<|head|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|eot|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|eot|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant\n{% else %}{{ eos_token }}{% endif %}"
    ),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]


@functools.cache
def _backend(kind):
    corpus = ["user assistant system model the answer is yes no what why\n\n  hello"]
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece: a space before the first word, and none after a special token
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127)), "é"]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return backend.to_str()


def tokenizer(style="chatml", kind="bytes", tagged=False):
    """It adds BOS to plain text, and its pad token is its EOS. `style` is a name above, or a template."""
    template = TEMPLATES.get(style, style)
    if template and not tagged:
        template = re.sub(r"{% (end)?generation %}", "", template)
    backend = Tokenizer.from_str(_backend(kind))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def shown(sequence, tokenizer):
    """The decoded tokens, with the trained ones in «»."""
    runs = groupby(zip(sequence.ids.tolist(), sequence.trained, strict=True), key=lambda pair: pair[1])
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"«{text}»" if trained else text for trained, text in texts)


def trained_spans(sequences):
    """For each, the ids before it and its own."""
    for sequence in sequences:
        edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()


def prompt_ids(tokenizer, messages, tools=None, **variables):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **variables).input_ids


def chat(*texts):
    """Alternating turns, the user's first."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "fetch", "description": "d", "parameters": _PARAMETERS}}]


def question(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def calling(argument, reasoning=None):
    call = {"type": "function", "function": {"name": "fetch", "arguments": {"x": argument}}}
    return answer("", reasoning) | {"tool_calls": [call]}


def result(text):
    return {"role": "tool", "content": text}
