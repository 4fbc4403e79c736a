"""`lora.targets`, judged by the layers that plain PEFT adapts when it is given the saved config."""

import pytest
from peft import PeftModel
from peft.tuners.lora import LoraLayer

from areno import InputError
from areno.models.adapters import add_lora
from areno.models.conformance import tiny_model
from areno.recipe import load_recipe

BLOCK = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]


def targets(text):
    return load_recipe({"model": "any/model", "data": "rows.jsonl"}, [f"lora.targets={text}"]).lora.targets


@pytest.mark.parametrize(("family", "inside"), [("llama", "model"), ("gemma3", "model.language_model")])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("all-linear", [f"layers.{layer}.{name}" for layer in (0, 1) for name in BLOCK]),
        ("q_proj,lm_head", ["layers.0.self_attn.q_proj", "layers.1.self_attn.q_proj", "lm_head"]),
        (r".*layers\.[1-9]{1,2}\..*(q|up)_proj", ["layers.1.self_attn.q_proj", "layers.1.mlp.up_proj"]),
        ("layers.0.self_attn.k_proj", ["layers.0.self_attn.k_proj"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_targets_name_layers_of_the_language_model_only(tmp_path, family, inside, text, expected):
    add_lora(tiny_model(family), targets=targets(text)).save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny_model(family), tmp_path).get_base_model()
    adapted = [
        path.removeprefix(f"{inside}.") for path, layer in loaded.named_modules() if isinstance(layer, LoraLayer)
    ]
    assert sorted(adapted) == sorted(expected)


def test_a_pattern_for_the_dense_mlps_leaves_the_experts_alone():
    model = add_lora(tiny_model("qwen3_moe"), targets=[".*(up|down|gate)_proj"])
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained and not any("experts" in name for name in trained)


def test_what_matches_nothing_is_named():
    with pytest.raises(InputError, match=r"must match a whole path, such as model\.layers\.0\.self_attn\.q_proj"):
        add_lora(tiny_model("llama"), targets=targets("(q|k)_proj"))
    with pytest.raises(InputError, match="no layer 'fc1'"):
        add_lora(tiny_model("gemma3"), targets=["fc1"])
    with pytest.raises(InputError, match=r"no regular expression.*`\.\*`"):
        targets("'*.q_proj'")
