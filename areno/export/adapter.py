"""A PEFT adapter with its tokenizer, and without the run's records, which name the user's files."""

import shutil
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from transformers import GenerationConfig

from areno.errors import InputError
from areno.export.fidelity import check_tokenizer, logits, probe, require_close
from areno.models.adapters import why_peft_refuses
from areno.models.load import load_run
from areno.models.saved import SavedModel


def write_adapter(saved: SavedModel, folder: Path) -> float:
    """Gives how far the logits are from the trained model's when plain PEFT loads the folder."""
    assert saved.run
    encoder, final = saved.encoder, saved.run.final
    _, ids = probe(saved)
    model = load_run(saved.run, dtype=torch.float32, device="cpu")
    config = PeftConfig.from_pretrained(str(final))
    if refusal := why_peft_refuses(model, config.target_modules or ()):
        raise InputError(refusal)
    trained = logits(model, ids)

    shutil.copyfile(final / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    config.base_model_name_or_path, config.revision = saved.recipe.model.name, saved.run.record["model_revision"]
    config.save_pretrained(str(folder))
    encoder.tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.pad_id).save_pretrained(folder)

    reloaded = PeftModel.from_pretrained(model.unload(), str(folder))
    check_tokenizer(saved, folder)
    return require_close(logits(reloaded.eval(), ids), trained, "saving and loading")
