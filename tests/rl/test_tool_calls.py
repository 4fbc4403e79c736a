"""Calls that a chat template has written are read back, in each of the syntaxes in use."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.data import Encoder
from areno.rl.tool_calls import Call, call_reader, compare
from tests.data import styles

FRAME = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in (m.tool_calls or []) | map(attribute='function') %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EACH = "{% for key, value in call.arguments.items() %}"
SYNTAXES = {
    "object": "<call>\n{{ call | tojson }}\n</call>",
    "bare object": "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}",
    "name, then JSON": "<to>{{ call.name }}<with>{{ call.arguments | tojson }}</to>",
    "tags": (
        "<function={{ call.name }}>\n" + EACH + "<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
    ),
    "python": (
        "<calls>{{ call.name }}(" + EACH + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
        "</calls>"
    ),
}
CALLS = [
    Call("files.find", {"pattern": 'a "b", (c)\n  d}', "depth": -2.5, "filter": {"tags": ["x", 1]}, "all": False}),
    Call("now", {}),
]


class Template:
    def __init__(self, text):
        self.tokenizer = styles.tokenizer(text)
        self.read = call_reader(Encoder(self.tokenizer))

    def write(self, *calls):
        """With plain transformers."""
        listed = [{"type": "function", "function": call._asdict()} for call in calls]
        messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": listed}]
        return self.tokenizer.apply_chat_template(messages, tokenize=False).partition("QUESTION")[2]


@pytest.fixture(scope="module", params=SYNTAXES)
def template(request):
    return Template(FRAME.replace("CALL", SYNTAXES[request.param]))


def answer(template, *calls):
    return template.write(*calls).partition("assistant\n")[2].removesuffix("<|im_end|>\n")


def test_calls_are_read_back(template):
    for calls in ([], CALLS[:1], CALLS[1:], CALLS):
        assert template.read(answer(template, *calls), None) == calls


def test_prose_reasoning_and_half_a_call_make_no_call(template):
    text = answer(template, CALLS[0])
    assert template.read("I would call now() or {maybe} not.", None) == []
    assert template.read(f"<think>{text}</think>No need.", None) == []
    assert compare(template.read(text[: text.index("depth")], None), CALLS[:1]).exact == 0


@given(data=st.data())
def test_any_damage_to_a_call_is_survived(template, data):
    text = answer(template, *CALLS)
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    made = template.read(text[:start] + data.draw(st.text("{}[]\"'\\<>=,(x\n", max_size=4)) + text[end:], None)
    assert all(isinstance(call.name, str) and isinstance(call.arguments, dict | None) for call in made)


def test_a_tools_definition_tells_text_from_a_number():
    template, call = Template(FRAME.replace("CALL", SYNTAXES["tags"])), Call("dial", {"number": "112"})
    tool = {"function": {"name": "dial", "parameters": {"properties": {"number": {"type": "string"}}}}}
    assert template.read(answer(template, call), [tool]) == [call]
    assert template.read(answer(template, call), None) == [Call("dial", {"number": 112})]


@pytest.mark.parametrize(
    ("made", "match"),
    [
        ([Call("g", {}), Call("f", {"y": [True], "x": 1.0})], (2, 2, 2)),
        ([Call("f", {"x": "1", "y": [True]}), Call("g", None)], (2, 2, 0)),
        ([Call("f", {"x": 1, "y": [1]})], (2, 1, 0)),
        ([Call("g", {})] * 3, (3, 1, 1)),
        ([], (2, 0, 0)),
    ],
)
def test_calls_are_compared_as_json_in_any_order(made, match):
    assert compare(made, [Call("f", {"x": 1, "y": [True]}), Call("g", {})]) == match


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano", "gemma4"])
def test_published_templates(name):
    trl = find_spec("trl")
    if not trl or not (file := Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").is_file():
        pytest.skip("needs the chat templates that trl ships")
    template = Template(file.read_text(encoding="utf-8"))
    assert template.read(template.write(*CALLS), None) == CALLS
