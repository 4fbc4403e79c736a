"""The merged model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from areno.errors import InputError
from areno.export.fidelity import probe, require_close
from areno.export.llama_cpp import LlamaCpp
from areno.export.merged import Written, write_merged
from areno.export.modelfile import modelfile
from areno.models.saved import SavedModel

log = logging.getLogger(__name__)

FILE, PROJECTOR = "model.gguf", "mmproj-model.gguf"

HALF_PRECISION = 0.1
"""llama.cpp rounds activations and its cache to 16 bits. A wrong layout or a lost tensor is off by about 1."""


def write_gguf(
    saved: SavedModel, folder: Path, tools: LlamaCpp, dtype: str | None, quantize: str | None
) -> float | None:
    """Gives how far llama.cpp's logits are from the trained model's, if its tools can tell."""
    with TemporaryDirectory(dir=folder) as scratch:  # on the same disk, since the system's may be too small
        written = write_merged(saved, Path(scratch), dtype or "float16", may_stay_quantized=not dtype)
        converted = Path(scratch, FILE)
        log.info("converting with %s", tools.converter)
        tools.convert(Path(scratch), converted, dtype or "float16", saved.recipe.output.name)
        error = _compare(saved, tools, converted, written, written.error + HALF_PRECISION)
        if quantize:
            tools.quantize(converted, folder / FILE, quantize)
            error = None if error is None else _compare(saved, tools, folder / FILE, written, torch.inf)
        else:
            converted.rename(folder / FILE)
        if saved.run and "images" in saved.run.record["data"]["train"]:
            _write_projector(saved, tools, Path(scratch), folder / PROJECTOR, dtype or "float16")
    (folder / "Modelfile").write_text(modelfile(saved.encoder, FILE), encoding="utf-8")
    return error


def _write_projector(saved: SavedModel, tools: LlamaCpp, merged: Path, file: Path, dtype: str) -> None:
    """llama.cpp keeps the vision tower in a file of its own, which its programs take as --mmproj."""
    try:
        tools.convert(merged, file, dtype, saved.recipe.output.name, "--mmproj")
    except InputError as error:
        file.unlink(missing_ok=True)
        log.warning("the export takes text only, since the converter makes no projector for this model: %s", error)
        return
    log.info("give llama.cpp --mmproj %s for images. That file is not read back", file.name)
    if saved.recipe.model.processor:
        log.warning("llama.cpp prepares images by its own rules, so `model.processor` may not hold there")


def _compare(saved: SavedModel, tools: LlamaCpp, file: Path, written: Written, tolerance: float) -> float | None:
    text, ids = probe(saved)
    match tools.next_logits(file, text):
        case (found, logits) if found == ids:
            return require_close(torch.from_numpy(logits), written.trained[-1], "converting to GGUF", tolerance)
        case (found, _):
            log.warning("llama.cpp reads %r as %s, but training as %s. Its answers may be worse", text, found, ids)
        case None:
            log.warning("llama-debug is not among llama.cpp's tools, so only the converter's input was read back")
    return None
