"""Tiny checkpoints with what published ones have, and plain transformers to read them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import areno
from areno.engine import auto_class
from areno.models.conformance import tiny_model
from tests import tiny
from tests.cli.shell import areno as shell

IDS = torch.arange(20, tiny.VOCABULARY, 13)[None]
EXTRA_FILES = {"LICENSE": "Do as you like.\n", "preprocessor_config.json": '{"size": 8}'}


def publish(folder, family, **config):
    """In bfloat16, in the published class, with files, a config key and tensors that transformers passes over."""
    model = tiny_model(family, **config).cpu().bfloat16()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    for name, text in EXTRA_FILES.items():
        (folder / name).write_text(text)
    edit(folder / "config.json", known_to_other_tools=True)
    if family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        store(folder, tensors(folder) | {"mtp.fc.weight": torch.randn(8, 8).bfloat16()})
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors(folder):
    return {name: x.clone() for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}


def store(folder, state):
    save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors", {"format": "pt"})


def train(folder, **sections):
    """One large step on `folder/model`."""
    settings = {"train": {"steps": 1, "batch_size": 2, "lr": 0.03}, "data": {"eval": None}}
    return areno.train(tiny.recipe(folder, **settings | sections))


def export(run, *options, to="out"):
    status, _, err = shell("export", run, "--to", run.parent / to, *options)
    assert status == 0, err
    return run.parent / to


def load(folder):
    """Fails on a missing or unused tensor."""
    config = AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    assert [type(model).__name__] == config.architectures
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS.to(model.device), use_cache=False).logits.float().cpu()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())
