"""Tiny models that see, each saved with its family's own processor, and rows of drawn images for them."""

import copy
import functools
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import transformers
from packaging.version import Version
from PIL import Image

from areno.models.conformance import tiny_model
from areno.models.tiny_wrappers import WRAPPERS
from tests import tiny

HAS_TORCHVISION = find_spec("torchvision") is not None

needs_processor = pytest.mark.skipif(
    not HAS_TORCHVISION and Version(transformers.__version__) < Version("5.27"),
    reason="on this transformers, every processor needs torchvision",
)

_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_TILES = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _spec(family):
    """The processor's class, its image processor's, their settings, the special tokens, and the placeholder."""
    if family.startswith("qwen"):
        pixels = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 1024}}
        kind = "Qwen2_5_VL" if family == "qwen2_5_vl" else "Qwen3VL"
        return kind, "Qwen2VL", {}, pixels, _QWEN, "<|vision_start|><|image_pad|><|vision_end|>"
    if family == "gemma3":
        return "Gemma3", "Gemma3", {"image_seq_length": 4}, {"size": {"height": 8, "width": 8}}, _GEMMA, "<boi>"
    if family == "gemma4":
        tokens = _GEMMA | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>", "video": "<|video|>"}
        return (
            "Gemma4",
            "Gemma4",
            {},
            {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2},
            tokens,
            "<soft>",
        )
    if family == "idefics3":
        pixels = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        tokens = {"image_token": _TILES[0]} | {f"tile_{number}": own for number, own in enumerate(_TILES[1:])}
        return "Idefics3", "Idefics3", {"image_seq_len": 4}, pixels, tokens, "<image>"
    tokens = {"image_token": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"}
    settings = {"patch_size": 2, "spatial_merge_size": 2}
    return "Pixtral", "Pixtral", settings, {"patch_size": 2, "size": {"longest_edge": 8}}, tokens, "[IMG]"


@functools.cache
def processor(family):
    """Without torchvision, it has pillow's image processor and none for video."""
    kind, image_kind, settings, pixels, tokens, placeholder = _spec(family)
    if kind == "Pixtral" and not HAS_TORCHVISION:
        pytest.skip("its processor needs torchvision")
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{placeholder}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    template = tiny.CHATML.replace("{{ message.content }}", content)
    plain = tiny.tokenizer()
    plain.add_tokens(list(tokens.values()), special_tokens=True)
    named = {name: own for name, own in tokens.items() if name.endswith("_token")}
    tokenizer = type(plain)(
        tokenizer_object=plain.backend_tokenizer, chat_template=template, **plain.special_tokens_map, **named
    )
    images = getattr(transformers, f"{image_kind}ImageProcessor{'' if HAS_TORCHVISION else 'Pil'}")(**pixels)
    if HAS_TORCHVISION:  # as a user gets it: where torchvision has no Lanczos filter, transformers takes pillow's class
        with TemporaryDirectory() as folder:
            images.save_pretrained(folder)
            images = transformers.AutoImageProcessor.from_pretrained(folder)
    parts, kind = {"image_processor": images, "tokenizer": tokenizer}, getattr(transformers, f"{kind}Processor")
    if "video_processor" in kind.get_attributes():
        name = "Gemma4VideoProcessor" if family == "gemma4" else "Qwen2VLVideoProcessor"
        parts["video_processor"] = getattr(transformers, name)() if HAS_TORCHVISION else None
    if family == "gemma4":
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    with pytest.MonkeyPatch.context() as changed:
        if None in parts.values():
            changed.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
        return kind(**parts, chat_template=template, **settings)


def model_folder(path, family, monkeypatch, **config):
    stock = processor(family)
    for key, value in {"pooling_kernel_size": 2, "position_embedding_size": 32}.items():  # for the processor's least
        monkeypatch.setitem(WRAPPERS["gemma4"][1]["vision_config"], key, value)
    tokenizer, model = stock.tokenizer, tiny_model(family, **_vocabulary(family), **config).cpu()
    for name in ("image", "video", "audio", "vision_start", "vision_end"):
        if token := getattr(tokenizer, f"{name}_token", None):
            setattr(model.config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(token))
    model.save_pretrained(path)
    if getattr(stock, "video_processor", True) is None:  # which transformers can neither save nor load
        tokenizer.save_pretrained(path)
        monkeypatch.setattr("areno.data.images.processor.load_processor", lambda *_, **__: stock)
        monkeypatch.setattr(type(stock), "to_dict", lambda _: {})
    else:
        stock.save_pretrained(path)
    return Path(path)


def _vocabulary(family):
    return {"vocab_size": 352} | ({"vocab_size_per_layer_input": 352} if family == "gemma4" else {})


def picture(seed, width=12, height=8):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def said(role, *parts):
    """A message of text, and of images by their paths."""
    listed = [
        {"type": "text", "text": own} if isinstance(own, str) else {"type": "image", "image": str(own)} for own in parts
    ]
    return {"role": role, "content": listed}


def conversations(folder):
    """With one image, none, two side by side, and one in each of two turns. The images differ in shape."""
    paths = [Path(folder, f"{number}.png") for number in range(5)]
    for number, (path, size) in enumerate(zip(paths, [(12, 8), (8, 8), (8, 16), (20, 12), (8, 12)], strict=True)):
        picture(number, *size).save(path)
    return [
        [said("user", paths[0], "red river?"), said("assistant", "stone cloud")],
        [said("user", "green tiger"), said("assistant", "piano")],
        [said("user", "apple\n", paths[1], paths[2], "\nor window?"), said("assistant", "garden")],
        [said("user", paths[3]), said("assistant", "blue"), said("user", "and", paths[4]), said("assistant", "silver")],
    ]


def recipe(folder, family, monkeypatch, rows=None, config=None, **sections):
    """`tiny.recipe` on those conversations, which are also the held-out rows."""
    if not (folder / "model").exists():
        model_folder(folder / "model", family, monkeypatch, **config or {})
    if rows or not (folder / "train.jsonl").exists():
        rows = rows or [{"messages": messages} for messages in conversations(folder)]
        for name in ("train.jsonl", "eval.jsonl"):
            tiny.write_jsonl(folder / name, rows)
    return tiny.recipe(folder, **sections)


def stock_inputs(stock, messages, **options):
    messages = copy.deepcopy(messages)
    for part in (part for message in messages for part in message["content"] if "image" in part):
        part["image"] = Image.open(part["image"])
    return stock.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)
