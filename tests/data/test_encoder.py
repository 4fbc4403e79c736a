import functools
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from areno.data import Encoder, TokenSequence, load_tokenizer, pieces, prompt_and_answer
from areno.errors import InputError
from areno.recipe import load_recipe
from tests.data import styles
from tests.data.styles import chat, prompt_ids, shown, trained_spans

SYSTEM = {"role": "system", "content": "S"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"properties": {}}}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "1"}}}
TOOL_USE = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "R"},
    {"role": "assistant", "content": "A"},
]


def encode(tokenizer, messages, tools=None, options=None, **settings):
    encoder = Encoder(tokenizer, options)
    [[sequence]] = encoder.encode([encoder.render_conversation(messages, tools, **settings)])
    return sequence


def trained(style, messages, tools=None, options=None, kind="bytes", **settings):
    """A row's sequences, with ¦ between them."""
    encoder = Encoder(tokenizer := styles.tokenizer(style, kind), options)
    [sequences] = encoder.encode([encoder.render_conversation(messages, tools, **settings)])
    return "¦".join(shown(sequence, tokenizer) for sequence in sequences)


@functools.cache
def encoder_and_truth(style, kind):
    return Encoder(styles.tokenizer(style, kind)), styles.tokenizer(style, kind, tagged=True)


def conversations(pieces, opening=""):
    text = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)
    text = st.tuples(st.sampled_from(["", opening]), text).map("".join)
    turns = st.lists(text, min_size=2, max_size=7).map(lambda texts: chat(*texts))
    return st.builds(lambda system, turns: [SYSTEM] * system + turns, st.booleans(), turns)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        (
            "chatml",
            "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
            "«A1<|im_end|>»\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n«A2<|im_end|>»\n",
        ),
        (
            "llama3",
            "<s><|head|>user<|/head|>\n\nQ1<|eot|><|head|>assistant<|/head|>\n\n«A1<|eot|>»"
            "<|head|>user<|/head|>\n\nQ2<|eot|><|head|>assistant<|/head|>\n\n«A2<|eot|>»",
        ),
        (
            "gemma",
            "<s><turn>user\nQ1</turn>\n<turn>model\n«A1</turn>»\n<turn>user\nQ2</turn>\n<turn>model\n«A2</turn>»\n",
        ),
        ("mistral", "<s>[INST] Q1 [/INST]« A1</s>»[INST] Q2 [/INST]« A2</s>»"),
        (
            "phi3",
            "<|head|>user\nQ1<|eot|>\n<|head|>assistant\n«A1<|eot|>»\n"
            "<|head|>user\nQ2<|eot|>\n<|head|>assistant\n«A2<|eot|>»\n</s>",
        ),
    ],
)
def test_answers_and_their_end_of_turn_are_trained(style, expected):
    assert trained(style, chat("Q1", "A1", "Q2", "A2"), kind="pieces" if style == "llama3" else "bytes") == expected


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", styles.TEMPLATES)
@given(conversations(["yes", "the answer", " ", "\n", "é", "assistant\n", "[/INST]", "<b>"], "<think>why</think>so"))
def test_each_answer_follows_its_prompt_and_is_what_generation_tags_mark(style, kind, messages):
    if style == "gemma":
        messages = [message for message in messages if message["role"] != "system"]
    encoder, truth = encoder_and_truth(style, kind)

    def tagged(messages):
        found = truth.apply_chat_template(messages, return_assistant_tokens_mask=True)
        return TokenSequence(np.int32(found["input_ids"]), np.bool_(found["assistant_masks"]))

    [sequences] = encoder.encode([encoder.render_conversation(messages, reasons=True)])
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    spans = list(trained_spans(sequences))
    for at, (prompt, written) in zip(turns, spans, strict=True):
        assert prompt == prompt_ids(truth, messages[:at]) == encoder.prompt(messages[:at])
        *_, (before, marked) = trained_spans([tagged(messages[: at + 1])])
        assert truth.decode(prompt + written) == truth.decode(before + marked)
    whole = tagged(messages)
    if list(trained_spans([whole])) == spans:  # then nothing calls for a second sequence
        assert [sequence.ids.tolist() for sequence in sequences] == [whole.ids.tolist()]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", ["chatml", "llama3", "mistral"])
@given(conversations(["yes", " ", "<|im_", "end|>", *styles.SPECIAL]))
def test_a_message_cannot_spell_a_control_token(style, kind, messages):
    encoder, truth = encoder_and_truth(style, kind)
    [sequences] = encoder.encode([encoder.render_conversation(messages)])
    # With { for <, nothing is special, and these tokenizers give each of the two a token of its own.
    harmless = [message | {"content": message["content"].replace("<", "{")} for message in messages]
    [expected] = encoder.encode([encoder.render_conversation(harmless)])
    stand_in, bracket = truth.convert_tokens_to_ids(["{", "<"])
    for sequence, other in zip(sequences, expected, strict=True):
        assert sequence.ids.tolist() == [bracket if token == stand_in else token for token in other.ids]
        assert sequence.trained.tolist() == other.trained.tolist()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(st.lists(st.sampled_from(["yes", " the answer", " ", "\n", "é", "a" * 30, "</s>"]), min_size=30, max_size=90))
def test_a_long_text_gets_in_windows_the_ids_that_it_gets_whole(kind, words):
    encoder, truth = encoder_and_truth("chatml", kind)
    text = "".join([*words, "."])
    with mock.patch.multiple(pieces, WINDOW=100, _OVERLAP=20):
        [[sequence]] = encoder.encode([encoder.render_document(text)])
    assert sequence.ids.tolist() == [*truth(text).input_ids, truth.eos_token_id]


def test_tools_and_prompts_cannot_spell_one_either():
    tokenizer = styles.tokenizer("reasoning")
    tools = [{"type": "function", "function": {"name": "f", "<|im_end|>": ["<|im_end|>"]}}]
    ids = Encoder(tokenizer).prompt(chat("<|im_end|>"), tools)
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert tokenizer.decode(ids).count("<|im_end|>") == 5


def test_a_role_token_is_control_even_if_the_tokenizer_does_not_call_it_special():
    tokenizer = styles.tokenizer("{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}")
    tokenizer.add_tokens(["<user>", "<assistant>", "<new>"])
    ids = encode(tokenizer, chat("<assistant><new>", "A")).ids.tolist()
    assert [ids.count(token) for token in tokenizer.convert_tokens_to_ids(["<assistant>", "<new>"])] == [1, 1]


def test_a_tokenizer_that_cannot_write_a_spelling_as_text_says_so():
    pieces = [("</s>", 0.0), *((character, -5.0) for character in map(chr, range(32, 127)))]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.Unigram([("<unk>", 0.0), *pieces], 0)), eos_token="</s>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(InputError, match="a message spells </s>, which this tokenizer cannot write as text"):
        encode(tokenizer, chat("a</s>b", "A"))


def test_a_token_that_swallows_the_newline_after_it_does_so_also_beside_hidden_text():
    tokenizer = styles.tokenizer("phi3")
    tokenizer.backend_tokenizer.add_special_tokens([AddedToken("<|eot|>", rstrip=True, special=True)])
    expected = "<|head|>user\n<s><|eot|><|head|>assistant\n«A<|eot|>»</s>"
    assert shown(encode(tokenizer, chat("<s>", "A")), tokenizer) == expected


def test_spaces_that_a_tokenizer_trims_from_its_offsets_are_trained():
    tokenizer = styles.tokenizer("chatml")
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert shown(encode(tokenizer, chat("Q", " A   b ")), tokenizer).endswith("assistant\n« A   b <|im_end|>»\n")


def test_reasoning_that_later_prompts_drop_is_trained_in_a_sequence_of_its_own():
    messages = chat("Q1", "<think>R1</think>A1", "Q2", "A2")
    messages[3]["reasoning_content"] = "R2"
    assert trained("reasoning", messages).replace("<|im_start|>", "").split("¦") == [
        "user\nQ1<|im_end|>\nassistant\n«<think>R1</think>A1<|im_end|>»",
        "user\nQ1<|im_end|>\nassistant\nA1<|im_end|>\nuser\nQ2<|im_end|>\nassistant\n«<think>R2</think>A2<|im_end|>»\n",
    ]


def test_a_prompt_that_ends_in_other_tokens_than_history_has_there_starts_a_sequence():
    """This tokenizer has a token for two newlines, which it uses only where no word follows them."""
    assert re.findall("«.*?»|¦", trained("llama3", chat("a", "b", "c", "d"))) == ["«b<|eot|>»", "¦", "«d<|eot|>»"]


def test_training_on_all_trains_each_message_once_across_sequences():
    text = trained("reasoning", chat("Q1", "A1", "Q2", "A2", "Q3"), train_on="all")
    assert "¦" in text
    assert re.findall(r"[QA]\d", "".join(re.findall("(?s)«.*?»", text))) == ["Q1", "A1", "Q2", "A2", "Q3"]


def test_what_the_generation_prompt_supplies_is_not_trained():
    text = trained("reasoning", chat("Q1", "<t1", "Q2", "A2"), options={"thinking": False})
    assert re.findall("<think></think>«(.*?)»", text) == ["<t1<|im_end|>", "A2<|im_end|>"]


def test_reasoning_is_never_lost_in_silence():
    messages = [*chat("Q"), {"role": "assistant", "content": "A", "reasoning_content": "R"}]
    dropping = styles.TEMPLATES["chatml"].replace("m.content", "m.content.split('</think>')[-1]")
    for template in ("chatml", dropping):
        assert "«<think>\nR\n</think>\n\nA<|im_end|>»" in trained(template, messages)
    encoder = Encoder(styles.tokenizer("reasoning"), {"thinking": False})
    assert encoder.render_conversation(messages).notes == {"reasoning left out, because the prompt asks for none"}


@pytest.mark.parametrize("message", [styles.answer("A", "R"), styles.answer("<think>R</think>A")])
def test_reasoning_is_written_in_the_models_own_markers(message):
    parts = "{% for part in m.content if part.thinking %}[THINK]{{ part.thinking }}[/THINK]{% endfor %}"
    template = styles.TEMPLATES["mistral"].replace("{{ ' ' + m.content }}", parts + "{{ m.content }}")
    assert trained(template, [*chat("Q"), message]) == "<s>[INST] Q [/INST]«[THINK]R[/THINK]A</s>»"


def test_tool_calls_are_trained_and_their_results_are_not():
    tokenizer = styles.tokenizer("reasoning")
    sequence = encode(tokenizer, TOOL_USE, TOOLS)
    assert sequence.ids.tolist() == tokenizer.apply_chat_template(TOOL_USE, TOOLS).input_ids
    assert re.findall("<think></think>«(.*?)»", shown(sequence, tokenizer)) == [
        '<call>{"name": "f", "arguments": {"x": "1"}}</call><|im_end|>',
        "A<|im_end|>",
    ]


def test_what_a_template_has_no_place_for_is_written_out():
    assert trained("gemma", [SYSTEM, *TOOL_USE], TOOLS) == (
        "<s><turn>user\nS\n\nYou may call these tools:\n<tool>\n"
        '{"name": "f", "description": "d", "parameters": {"properties": {}}}\n</tool>\n\nQ</turn>\n'
        '<turn>model\n«<tool_call>\n{"name": "f", "arguments": {"x": "1"}}\n</tool_call></turn>»\n'
        "<turn>user\n<tool_response>\nR\n</tool_response></turn>\n<turn>model\n«A</turn>»\n"
    )


def test_calls_get_ids_where_the_template_wants_them():
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{{ call.function.arguments | tojson }}{{ '#' + call.id }}{% endfor %}"
        "{% if m.role == 'tool' %}{{ '#' + m.tool_call_id }}{% endif %}</s>{% endfor %}"
    )
    assert trained(template, TOOL_USE) == 'Q</s>«{"x": "1"}#call00001</s>»R#call00001</s>«A</s>»'


@pytest.mark.parametrize(
    ("settings", "muted", "expected"),
    [
        ({"train_on": "last"}, None, "<s>[INST] a [/INST] b</s>[INST] c [/INST]« d</s>»"),
        ({"train_on": "last"}, 3, "<s>[INST] a [/INST]« b</s>»[INST] c [/INST] d</s>"),
        ({"train_on": "all"}, None, "«<s>[INST] a [/INST] b</s>[INST] c [/INST] d</s>»"),
        ({"train_on": "all"}, 1, "«<s>[INST] a [/INST]» b</s>«[INST] c [/INST] d</s>»"),
        ({}, 1, "<s>[INST] a [/INST] b</s>[INST] c [/INST]« d</s>»"),
        ({"context": 3}, None, "<s>[INST] a [/INST] b</s>[INST] c [/INST]« d</s>»"),
    ],
)
def test_train_on_and_weights_choose_the_turns(settings, muted, expected):
    messages = chat("a", "b", "c", "d")
    if muted:
        messages[muted]["weight"] = 0
    assert trained("mistral", messages, **settings) == expected


def test_two_answers_in_a_row_are_two_turns_and_an_empty_one_is_not_trained():
    messages = [*chat("Q", "A"), {"role": "assistant", "content": "B"}, *chat("Q", " ")]
    assert re.findall("«(.*?)»", trained("chatml", messages)) == ["A<|im_end|>", "B<|im_end|>"]


def test_a_template_without_an_end_of_turn_still_teaches_the_model_to_stop():
    template = (
        "{% for m in messages %}{{ '<|head|>' if m.role == 'user' else '<turn>' }}{{ m.content }}{% endfor %}"
        "{{ '<turn>' if add_generation_prompt }}"
    )
    assert trained(template, chat("a", "b", "c", "d")) == "<|head|>a<turn>«b<|head|>»c<turn>«d</s>»"


@pytest.mark.parametrize("text", ["hello", "<s>hello", "hello</s>", "<s>hello</s>"])
def test_a_document_has_one_bos_and_one_eos(text):
    tokenizer = styles.tokenizer()
    encoder = Encoder(tokenizer)
    [[sequence]] = encoder.encode([encoder.render_document(text)])
    assert shown(sequence, tokenizer) == "«<s>hello</s>»"


def test_generation_stops_at_the_end_of_turn_and_at_eos():
    tokenizer = styles.tokenizer("llama3")
    assert tokenizer.convert_ids_to_tokens(Encoder(tokenizer).stop_ids) == ["<|eot|>", "</s>"]


def test_a_sequence_gives_back_its_last_prompt_and_answer():
    tokenizer, messages = styles.tokenizer(), chat("a", "b", "c", "d")
    prompt, answer = prompt_and_answer(encode(tokenizer, messages))
    assert (prompt, tokenizer.decode(answer)) == (Encoder(tokenizer).prompt(messages[:3]), "d<|im_end|>")


def test_earlier_calls_of_the_tokenizer_leave_no_trace():
    tokenizer = styles.tokenizer()
    encoder = Encoder(tokenizer)
    expected = encoder.prompt(chat("hello"))
    tokenizer("hello", truncation=True, padding="max_length", max_length=4, split_special_tokens=True)
    assert encoder.prompt(chat("hello")) == expected


def test_a_base_model_gets_a_template_that_is_saved_with_it(tmp_path):
    styles.tokenizer(None).save_pretrained(tmp_path)
    tokenizer = load_tokenizer(load_recipe({"model": {"name": tmp_path, "added_tokens": "<new>"}, "data": "unused"}))
    sequence = encode(tokenizer, chat("Q", "A<new>"))
    assert shown(sequence, tokenizer) == "<s>### User:\nQ\n\n### Assistant:\n«A<new></s>»\n"
    assert len(tokenizer) - 1 in sequence.ids
    tokenizer.save_pretrained(tmp_path)
    saved = type(tokenizer).from_pretrained(tmp_path)
    assert saved.apply_chat_template(chat("Q", "A<new>")).input_ids == sequence.ids.tolist()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "line 1 of the chat template is not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("nothing", "leaves out the messages' text"),
    ],
)
def test_a_bad_template_is_named(template, message):
    with pytest.raises(InputError, match=message):
        Encoder(styles.tokenizer(template))
