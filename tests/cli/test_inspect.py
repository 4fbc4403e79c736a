import json
import re
from collections import Counter

from transformers import GPT2Config, LlamaConfig, T5Config

from tests.cli.shell import areno
from tests.export.published import publish, train


def test_it_lists_what_is_fused_from_the_config_alone(tmp_path):
    LlamaConfig(num_hidden_layers=3, hidden_act="mish").save_pretrained(tmp_path)
    status, out, _ = areno("inspect", tmp_path)
    assert status == 0
    assert "3 x rotary attention" in out
    assert "7 x RMS norm" in out
    assert "3 x model.layers.0.mlp and its like: there is no kernel for MishActivation" in out
    assert "1 x Embedding: the plugin has no role for it" in out
    assert "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj" in out


def test_it_says_when_there_is_no_plugin(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    status, out, _ = areno("inspect", tmp_path)
    assert status == 0
    assert "there is no plugin for gpt2" in out
    assert "c_attn, c_fc, c_proj" in out


def test_what_is_no_language_model_is_the_users_mistake(tmp_path):
    assert areno("inspect", tmp_path).status == 2
    T5Config().save_pretrained(tmp_path)
    status, _, err = areno("inspect", tmp_path)
    assert status == 2
    assert "no causal language model of type t5" in err


def test_it_shows_the_path_that_a_wrapper_then_trains_on(tmp_path):
    run = train(publish(tmp_path / "model", "qwen3_5").parent)
    record = json.loads((run / "run.json").read_text())
    status, out, _ = areno("inspect", tmp_path / "model")
    assert status == 0 and out.startswith(record["model_class"])
    shown = {role: int(count) for count, role in re.findall(r"^fused +(\d+) x (.*)", out, re.MULTILINE)}
    assert shown == Counter(record["patch"]["patched"].values())
    assert "rows: packed\n" in out and record["plan"]["packing"]
    assert "model.visual stays frozen" in out and "Conv3d" not in out
