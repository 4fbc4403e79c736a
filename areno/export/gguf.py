"""The merged model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from areno.export.fidelity import probe, require_close
from areno.export.llama_cpp import LlamaCpp
from areno.export.merged import Written, write_merged
from areno.export.modelfile import modelfile
from areno.models.saved import SavedModel

log = logging.getLogger(__name__)

FILE = "model.gguf"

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
    (folder / "Modelfile").write_text(modelfile(saved.encoder, FILE), encoding="utf-8")
    return error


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
