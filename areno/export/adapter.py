"""A PEFT adapter with its tokenizer, and without the run's records, which name the user's files."""

from pathlib import Path

from areno.errors import InputError
from areno.export import ExportError
from areno.export.fidelity import check_tokenizer, probe, require_close
from areno.export.trained import base_of
from areno.models.adapters import copy_adapter, load_adapter, load_strictly, why_peft_refuses
from areno.models.folder.companions import save_tokenizer, write_generation
from areno.models.saved import SavedModel


def write_adapter(saved: SavedModel, folder: Path) -> float:
    """Gives how far the logits are from the trained model's when plain PEFT loads the folder on the published class."""
    assert saved.run
    _, ids = probe(saved)
    with base_of(saved, folder) as base:
        tuned, reloaded = base.streamed(), base.streamed()
        where = {"base_model_name_or_path": base.source.name, "revision": saved.run.record["model_revision"]}
        config = copy_adapter(reloaded.model, saved.run.final, folder, **where)
        if refusal := why_peft_refuses(reloaded.model, config.target_modules or ()):
            raise InputError(refusal)
        save_tokenizer(saved.encoder.tokenizer, folder)
        write_generation(folder, base.source, base.config, saved.encoder)
        check_tokenizer(saved, folder)

        with tuned.tied() as model:
            load_adapter(model, saved.run.final)
        try:
            with reloaded.tied() as model:
                load_strictly(model, folder)
        except ValueError as error:
            raise ExportError(str(error)) from error
        return require_close(reloaded.logits(ids), tuned.logits(ids), "saving and loading")
