"""A run's result, in a form that other tools load. Each form is read back and compared before it gets its name.

merged    the source's folder with the trained tensors changed (trained, streamed, fidelity, card)
adapter   a PEFT adapter
gguf      the merged model for llama.cpp and Ollama (llama_cpp, modelfile)
hub       publishing any of them
"""

import logging
from pathlib import Path
from typing import Literal

from areno.errors import InputError
from areno.runs import atomic
from areno.runs.folder import RunFolder

log = logging.getLogger(__name__)


class ExportError(RuntimeError):
    """What was written is not the trained model, so it was discarded."""


def export(
    run: str | Path | RunFolder,
    to: str | Path,
    form: Literal["merged", "adapter", "gguf"] = "merged",
    *,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    quantize: str | None = None,
    llama_cpp: Path | None = None,
    push: str | None = None,
    public: bool = False,
) -> str | None:
    """Writes the folder `to`, whole or not at all. Gives its address on the hub, if it is pushed.

    Args:
        dtype: Of the stored weights. The default is the one that the run computed in, and float16 for gguf.
        quantize: For gguf, a type that llama-quantize knows, such as Q4_K_M.
        llama_cpp: For gguf, where llama.cpp's tools are, if not on PATH.
        push: A new or empty repository on the hub to upload the folder to. It is private unless `public`.
    """
    folder, target = RunFolder.open(run), Path(to).resolve()
    _check_form(folder, form)
    if form != "gguf" and (quantize or llama_cpp):
        raise InputError("--quantize and --llama-cpp belong to --format gguf")
    if form == "adapter" and dtype:
        raise InputError("an adapter is always stored in float32; leave out --dtype")
    if public and not push:
        raise InputError("--public belongs to --push")
    _check_target(target)

    from areno.export.llama_cpp import LlamaCpp

    tools = LlamaCpp.find(llama_cpp, quantize) if form == "gguf" else None  # before the slow imports

    from areno.export import hub
    from areno.export.adapter import write_adapter
    from areno.export.card import write_card
    from areno.export.gguf import write_gguf
    from areno.export.merged import write_merged
    from areno.models.adapter_base import write_changes
    from areno.models.base import quiet_transformers
    from areno.models.load import require_result
    from areno.models.saved import SavedModel

    require_result(folder)
    saved = SavedModel(folder.recipe, folder)
    repository = hub.reserve(push, public=public) if push else None
    if push and form == "adapter" and Path(folder.recipe.model.name).is_absolute():
        log.warning("the adapter names its base by a path on this machine, so it loads nowhere else as it is")
    with atomic.writing(target) as draft, quiet_transformers():
        draft.mkdir()
        if tools:
            error = write_gguf(saved, draft, tools, dtype, quantize)
        elif form == "merged":
            error = write_merged(saved, draft, dtype or folder.record["dtype"], may_stay_quantized=not dtype).error
        else:
            error = write_adapter(saved, draft)
            write_changes(folder.recipe.model, draft)
        write_card(folder, draft, form, repository or target.name)
    if error is not None:
        log.info("read back: its logits differ from the trained model's by %.1e of their spread", error)
    return hub.upload(target, repository) if repository else None


def _check_form(run: RunFolder, form: str) -> None:
    recipe = run.recipe
    if recipe.model.hyper_connections or any(run.final.glob("hyper_connections.*")):  # its base may have had them
        raise InputError(
            f"{run.path} was trained with added hyper-connection streams. Other tools would load its weights without "
            "the mixing and compute another function. Use it with `areno.load`, `areno chat` or `areno eval`"
        )
    if form == "adapter" and not recipe.lora:
        raise InputError(f"{run.path} trained all weights, so it has no adapter. Use --format merged")
    if form == "adapter" and recipe.model.init == "random":
        raise InputError(f"{run.path} started from random weights, which no one else can load. Use --format merged")


def _check_target(target: Path) -> None:
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} already exists, and an export never replaces files. Name a new folder")
        if target == Path.cwd():
            raise InputError("--to names the working directory. Name a new folder")
        atomic.aside(target).mkdir(parents=True, exist_ok=True)
        atomic.discard(atomic.aside(target))
    except OSError as error:
        raise InputError(f"--to: cannot write {target}: {error.strerror}") from error
