"""A tuned model in real llama.cpp. Its tools must be on PATH: conda-forge's llama.cpp=8646 has them all."""

import re
import shutil
import subprocess

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, Idefics3Config, Idefics3ForConditionalGeneration

import areno
from areno.data import Encoder
from areno.export.modelfile import modelfile
from tests import tiny
from tests.cli.shell import areno as shell
from tests.images import seeing

TOOLS = ("convert_hf_to_gguf.py", "llama-completion", "llama-debug", "llama-mtmd-cli", "llama-quantize")
ANSWERS = {"Who are you?": "A heron on stilts.", "Where do you live?": "Beside the old mill."}

needs_llama_cpp = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs llama.cpp's tools on PATH")


def output_of(*command):
    command = [*command, "--jinja", "--temp", "0", "-n", "30", "-t", "1"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout.strip()


@needs_llama_cpp
def test_llama_cpp_gives_the_tuned_answers(tmp_path):
    # The converter accepts only the tokenizers that it knows.
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path / "model")
    tiny.model(vocab_size=len(tokenizer), hidden_size=64, tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": key, "response": text} for key, text in ANSWERS.items()])
    settings = {"lora": {"rank": 16, "alpha": 32}, "train": {"steps": 40, "batch_size": 2}, "data": {"eval": None}}
    run = areno.train(tiny.recipe(tmp_path, **settings))

    status, out, err = shell("export", run, "--to", tmp_path / "out", "--format", "gguf")
    assert status == 0, err
    assert float(re.search(r"differ .* by (\S+)", err)[1]) < 1e-2
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    for prompt, answer in ANSWERS.items():
        said = output_of("llama-completion", "-m", out.strip(), "-p", prompt, "--single-turn", "--no-display-prompt")
        assert said == f"{answer} [end of text]"

    status, _, err = shell("export", run, "--to", tmp_path / "small", "--format", "gguf", "--quantize", "Q4_X")
    assert status == 2
    assert "Q4_K_M" in err


@needs_llama_cpp
@seeing.needs_processor
def test_llama_cpp_tells_the_tuned_images_apart_through_the_projector_file(tmp_path):
    tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "image_seq_len": 4}
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", **tiles)
    processor.save_pretrained(tmp_path / "model")
    text = tiny.model(vocab_size=len(processor.tokenizer), hidden_size=64, architectures=["VLlama3ForCausalLM"]).config
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    tokens = {"image_token_id": processor.image_token_id, "pad_token_id": 0}
    config = Idefics3Config(text_config=text, vision_config=tower, initializer_range=0.1, **tokens)
    Idefics3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    colours = ["red", "green", "blue"]
    for colour in colours:
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    rows = [{"image": f"{colour}.png", "question": "Which colour?", "answer": colour} for colour in colours]
    tiny.write_jsonl(tmp_path / "train.jsonl", rows)
    settings = {"lora": {"rank": 16, "alpha": 32, "vision": True}, "train": {"steps": 40, "batch_size": 3}}
    run = areno.train(tiny.recipe(tmp_path, data={"eval": None}, **settings))

    status, out, err = shell("export", run, "--to", tmp_path / "out", "--format", "gguf")
    assert status == 0, err
    files = ["-m", out.strip(), "--mmproj", tmp_path / "out" / "mmproj-model.gguf"]
    for colour in colours:
        said = output_of("llama-mtmd-cli", *files, "--image", tmp_path / f"{colour}.png", "-p", "Which colour?")
        assert said == colour


def test_the_modelfile_repeats_the_chat_templates_text_and_stop_token():
    default_system = "{% if messages[0].role != 'system' %}<|im_start|>system\nSay \"hi\".<|im_end|>\n{% endif %}"
    assert modelfile(Encoder(tiny.tokenizer(default_system + tiny.CHATML)), "model.gguf") == (
        'FROM ./model.gguf\nTEMPLATE """'
        "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n<|im_start|>user\n"
        r'{{ else }}{{ "<|im_start|>system\nSay \"hi\".<|im_end|>\n<|im_start|>user\n" }}{{ end }}'
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if $last }}<|im_end|>\n<|im_start|>assistant\n{{ else }}<|im_end|>\n<|im_start|>assistant\n{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<|im_end|>\n<|im_start|>user\n{{ end }}'
        '{{ end }}{{ end }}"""\nPARAMETER stop "<|im_end|>"\n'
    )
