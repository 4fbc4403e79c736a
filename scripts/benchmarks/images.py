"""The first epoch on rows with an image each, in each contender's own trainer. The tower is frozen.

Every image is another JPEG file, so each is decoded and goes through the tower, and nothing comes from a cache.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.models import ALPHA, RANK, RECIPES, TOKENIZER, Setup, note_trained, train_areno
from benchmarks.shapes import TINY_TOWER, TOWERS
from benchmarks.trainers import train_trl

WORKERS = 4
"""Of a peer's data loader."""
TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sft(contender: str, side: int, words: int, **options: Any) -> Figures:
    """A row has a picture of `side` x `side`, and so many `words` of one token each. The answer is half of them.

    "Waits" is the share of the timed steps in which the host stood still for pixels. The GPU waits for no longer than
    that, since it may have work queued.
    """
    setup = Setup.of(contender, options | {"checkpoint": str(bench.scratch / "model")})
    if not save_model(setup):
        bench.notes.append("not measured: the model's processor needs torchvision")
        return {}
    steps = setup.warm + setup.timed + setup.profiled + 4
    rows = [_row(bench.scratch / f"{number}.jpg", side, words) for number in range(steps * setup.rows)]
    waits = Waits()

    def loop(tick: Callable[..., None]) -> None:
        (_areno if contender in RECIPES else _peer)(contender, setup, rows, waits, partial(waits.after_step, tick))

    figures = setup.measure(loop)
    del figures["First step s"]  # writing the files comes between the imports and the rest of the start
    seconds = sum(waits.by_step[setup.warm + 1 :][: setup.timed])
    return figures | {"Waits": f"{1e3 * seconds / setup.timed / float(figures['ms']):.1%}"}


class Waits:
    """The seconds that each step spends in a method."""

    def __init__(self) -> None:
        self.by_step = [0.0]

    def in_method(self, owner: type, name: str) -> Any:
        original = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            start, result = time.perf_counter(), original(*arguments)
            self.by_step[-1] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, timed)

    def after_step(self, tick: Callable[..., None], *_: Any) -> None:
        self.by_step.append(0.0)
        tick()


def save_model(setup: Setup) -> bool:
    """Qwen3.5 with its tower and its processor, around the benchmark's tokenizer. False if that cannot be built."""
    if not find_spec("torchvision"):
        return False
    folder = setup.checkpoint
    named = {f"{name}_token": token for name, token in TOKENS.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, extra_special_tokens=named)
    tokenizer.chat_template = TEMPLATE
    tower, text = TOWERS[setup.shape] | (TINY_TOWER if bench.tiny else {}), setup.config
    pixels = transformers.Qwen2VLImageProcessor(
        patch_size=tower["patch_size"], size={"shortest_edge": 32**2, "longest_edge": 4096**2}
    )
    video = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(pixels, tokenizer, video, chat_template=TEMPLATE).save_pretrained(folder)
    config = transformers.Qwen3_5Config(
        text_config=text | {"vocab_size": max(text["vocab_size"], len(tokenizer))},
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    )
    with torch.device(bench.DEVICE):
        transformers.AutoModelForImageTextToText.from_config(config, dtype=bench.DTYPE).save_pretrained(folder)
    bench.forget_memory()
    return True


def _row(path: Path, side: int, words: int) -> dict[str, Any]:
    """Smooth colours with some grain, which JPEG packs about as tightly as a photograph."""
    from PIL import Image

    draws = np.random.default_rng(int(path.stem))
    smooth = Image.fromarray(draws.integers(0, 240, (12, 12, 3), np.uint8)).resize((side, side))
    grain = draws.integers(0, 16, (side, side, 1), np.uint8)
    Image.fromarray(np.minimum(np.asarray(smooth), 239) + grain).save(path, quality=90)
    question, answer = (" ".join(draws.choice(["red", "green", "blue", "water"], words // 2)) for _ in range(2))
    return {
        "images": [str(path)],
        "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}],
        "completion": [{"role": "assistant", "content": [{"type": "text", "text": answer}]}],
    }


def _areno(contender: str, setup: Setup, rows: list[Any], waits: Waits, tick: Callable[..., None]) -> None:
    from areno.models.vision.tower import Tower

    with waits.in_method(Tower, "_prepared"):
        train_areno(contender, setup, {"data.eval": 0, "train.steps": len(rows) // setup.rows}, tick, train_data=rows)


def _peer(contender: str, setup: Setup, rows: list[Any], waits: Waits, tick: Callable[..., None]) -> None:
    from datasets import Dataset, Image, List

    given = _unsloth(setup) if contender == "unsloth" else _transformers(setup)
    note_trained(given["model"])
    given["train_dataset"] = Dataset.from_list(rows).cast_column("images", List(Image()))
    settings = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    settings |= {"max_length": setup.length, "dataloader_num_workers": WORKERS * bench.ON_GPU}
    with waits.in_method(transformers.Trainer, "get_batch_samples"):
        train_trl("SFT", setup, given, tick, **settings)


def _unsloth(setup: Setup) -> dict[str, Any]:
    from unsloth import FastVisionModel
    from unsloth.trainer import UnslothVisionDataCollator

    bench.wants("flash_attn")
    shared = {"use_gradient_checkpointing": setup.checkpointing}
    model, processor = FastVisionModel.from_pretrained(
        setup.checkpoint, max_seq_length=setup.length, dtype=bench.DTYPE, load_in_4bit=False, **shared
    )
    model = FastVisionModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, target_modules=setup.targets, finetune_vision_layers=False, **shared
    )
    collator = UnslothVisionDataCollator(model, processor, resize="max")  # by default it shrinks images to 512
    return {"model": model, "processing_class": processor, "data_collator": collator}


def _transformers(setup: Setup) -> dict[str, Any]:
    from peft import LoraConfig, get_peft_model

    model = transformers.AutoModelForImageTextToText.from_pretrained(
        setup.checkpoint, dtype=bench.DTYPE, device_map={"": bench.DEVICE}
    )
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=setup.targets))
    return {"model": model, "processing_class": transformers.AutoProcessor.from_pretrained(setup.checkpoint)}
