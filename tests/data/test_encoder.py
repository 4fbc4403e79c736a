import functools
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from areno.data import Encoder, load_tokenizer, prompt_and_answer
from areno.errors import InputError
from areno.recipe import load_recipe
from tests.data import styles
from tests.data.styles import chat, shown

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
    return encoder.encode([encoder.render_conversation(messages, tools, **settings)])[0]


def trained(style, messages, tools=None, **settings):
    tokenizer = styles.tokenizer(style)
    return shown(encode(tokenizer, messages, tools, **settings), tokenizer)


@functools.cache
def encoder_and_truth(style, kind):
    return Encoder(styles.tokenizer(style, kind)), styles.tokenizer(style, kind, tagged=True)


def conversations(pieces):
    text = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)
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
    assert trained(style, chat("Q1", "A1", "Q2", "A2")) == expected


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", styles.TEMPLATES)
@given(conversations(["yes", "the answer", " ", "\n", "é", "assistant\n", "[/INST]", "<b>", "<think>why</think>"]))
def test_ids_and_mask_equal_those_of_a_template_with_generation_tags(style, kind, messages):
    if style == "gemma":
        messages = [message for message in messages if message["role"] != "system"]
    encoder, truth = encoder_and_truth(style, kind)
    [sequence] = encoder.encode([encoder.render_conversation(messages)])
    expected = truth.apply_chat_template(messages, return_assistant_tokens_mask=True)
    assert sequence.ids.tolist() == expected["input_ids"]
    assert sequence.trained.tolist() == list(map(bool, expected["assistant_masks"]))
    assert (
        encoder.prompt(messages[:-1]) == truth.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
    )


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", ["chatml", "llama3", "mistral"])
@given(conversations(["yes", " ", "<|im_", "end|>", *styles.SPECIAL]))
def test_a_message_cannot_spell_a_control_token(style, kind, messages):
    encoder, truth = encoder_and_truth(style, kind)
    [sequence] = encoder.encode([encoder.render_conversation(messages)])
    # With { for <, nothing is special, and these tokenizers give each of the two a token of its own.
    harmless = [message | {"content": message["content"].replace("<", "{")} for message in messages]
    expected = truth.apply_chat_template(harmless, return_assistant_tokens_mask=True)
    stand_in, bracket = truth.convert_tokens_to_ids(["{", "<"])
    assert sequence.ids.tolist() == [bracket if token == stand_in else token for token in expected["input_ids"]]
    assert sequence.trained.tolist() == list(map(bool, expected["assistant_masks"]))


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


def test_reasoning_is_trained_where_the_template_keeps_it():
    messages = chat("Q1", "<think>R1</think>A1", "Q2", "A2")
    messages[3]["reasoning_content"] = "R2"
    assert re.findall("«(.*?)»", trained("reasoning", messages)) == ["A1<|im_end|>", "<think>R2</think>A2<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_not_trained():
    text = trained("reasoning", chat("Q1", "<t1", "Q2", "A2"), options={"thinking": False})
    assert re.findall("assistant\n(.*?)»", text) == ["«<t1<|im_end|>", "<think></think>«A2<|im_end|>"]


def test_reasoning_is_never_lost_in_silence():
    messages = [*chat("Q"), {"role": "assistant", "content": "A", "reasoning_content": "R"}]
    assert "«<think>\nR\n</think>\n\nA<|im_end|>»" in trained("chatml", messages)
    dropping = styles.TEMPLATES["chatml"].replace("m.content", "m.content.split('</think>')[-1]")
    notes = Encoder(styles.tokenizer(dropping)).render_conversation(chat("Q", "<think>why</think>A")).notes
    assert notes == {"reasoning of the last turn left out by the chat template"}


def test_tool_calls_are_trained_and_their_results_are_not():
    tokenizer = styles.tokenizer("reasoning")
    sequence = encode(tokenizer, TOOL_USE, TOOLS)
    assert sequence.ids.tolist() == tokenizer.apply_chat_template(TOOL_USE, TOOLS).input_ids
    assert re.findall("«<think></think>(.*?)»", shown(sequence, tokenizer)) == [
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
    assert shown(encoder.encode([encoder.render_document(text)])[0], tokenizer) == "«<s>hello</s>»"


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


def published_templates():
    """The templates of real models, as TRL ships them."""
    spec = find_spec("trl")
    names = "cohere2 deepseekv3 gemma gemma3 gemma4 glm4moe gptoss llama3 llama3_1 phi3 qwen2_5 qwen3 qwen3_5_think"
    return [Path(spec.origin).parent / "chat_templates" / f"{name}.jinja" for name in names.split()] if spec else []


@pytest.mark.parametrize("path", published_templates(), ids=lambda path: path.stem)
def test_published_templates_train_each_answer_from_its_prompt_to_its_stop(path):
    tokenizer = styles.tokenizer(None)
    tokenizer.chat_template = path.read_text()
    tokenizer.add_tokens(re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>", tokenizer.chat_template), True)
    encoder, messages = Encoder(tokenizer), chat("Q1", "A1", "Q2", "A2")
    [plain] = encoder.encode([encoder.render_conversation(messages)])
    rendered = tokenizer.apply_chat_template(messages).input_ids
    assert plain.ids.tolist() == rendered + [tokenizer.eos_token_id] * (path.stem == "glm4moe")
    prompt, answer = prompt_and_answer(plain)
    assert tokenizer.decode(encoder.prompt(messages[:3])).startswith(tokenizer.decode(prompt))
    assert set(answer[-2:]) & set(encoder.stop_ids)

    call = {"type": "function", "function": {"name": "f", "arguments": {"x": "A3"}}}
    use = [*chat("Q3"), TOOL_USE[1] | {"tool_calls": [call]}, {"role": "tool", "content": "Q4"}, *chat("", "A4")[1:]]
    spans = re.findall("(?s)«(.*?)»", shown(encode(tokenizer, messages + use, TOOLS), tokenizer))
    assert [re.findall(r"[QA]\d", span) for span in spans] == [["A1"], ["A2"], ["A3"], ["A4"]]
