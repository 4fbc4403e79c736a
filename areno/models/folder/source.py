"""Where a model's files are. For one on the hub, that is its commit's folder in the cache."""

import json
import logging
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from areno.recipe.schema import Model

log = logging.getLogger(__name__)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

# A copy of the untrained weights in another format is what some servers would load first.
_ANY_WEIGHTS = [f"*.{suffix}" for suffix in ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "h5", "msgpack", "ot")]
_ANY_WEIGHTS += ["*.onnx", "*.onnx_data", "*.tflite", "*.index.json"]
# These describe the making of the source: its card, and the records of areno's and transformers' trainers.
_RECORDS = ["README.md", "run.json", "recipe.yaml", "trainer_state.json", "*_results.json", "*.tfevents.*"]


def commit_of(model: Model) -> str | None:
    """What `model.revision` names on the hub just now. None for a folder, and for a config that the recipe gives."""
    if Path(model.name).is_dir() or (model.init == "random" and "model_type" in model.config):
        return None
    return file_of(model, "config.json").parent.name


def pinned(model: Model, commit: str | None) -> Model:
    """A branch on the hub moves, so all that follows a run's start goes by the commit."""
    return model.model_copy(update={"revision": commit or model.revision})


def file_of(model: Model, name: str) -> Path:
    """Downloads the file if need be. Raises an OSError if there is none."""
    is_local = Path(model.name).is_dir()
    path = Path(model.name, name) if is_local else Path(cached_file(model.name, name, revision=model.revision))
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}")
    return path


def weight_files(model: Model) -> list[Path]:
    try:
        return [file_of(model, WEIGHTS)]
    except OSError:
        shards = json.loads(file_of(model, INDEX).read_bytes())["weight_map"].values()
        return [file_of(model, shard) for shard in sorted(set(shards))]


def other_files(model: Model) -> dict[Path, Path]:
    """By their place in the folder: all but the weights, the records, hidden files, and subfolders with either."""
    folder = file_of(model, "config.json").parent
    if not Path(model.name).is_dir():
        unwanted = [*_ANY_WEIGHTS, *_RECORDS, "original/*", "onnx/*", "metal/*"]
        try:
            snapshot_download(model.name, revision=folder.name, ignore_patterns=unwanted)
        except OSError as error:
            log.debug("only the files of %s that are in the cache are carried over: %s", model.name, error)

    def is_left_out(path: Path) -> bool:
        return any(fnmatch(path.name, pattern) for pattern in (*_ANY_WEIGHTS, *_RECORDS))

    found = []
    for entry in sorted(folder.glob("[!.]*")):
        inside = [entry] if entry.is_file() else [path for path in entry.rglob("*") if path.is_file()]
        if entry.name != "__pycache__" and not any(map(is_left_out, inside)):
            found += inside
    return {path.relative_to(folder): path for path in found}
