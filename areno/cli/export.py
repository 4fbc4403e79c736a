"""`areno export`."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from areno.cli.options import Base
from areno.errors import InputError
from areno.notices import tell


def export(
    run: Annotated[Path, typer.Argument(help="A finished run's folder, its best/ or one of its checkpoints.")],
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to make.")] = None,
    form: Annotated[
        Literal["merged", "adapter", "gguf"],
        typer.Option("--format", help="A transformers model, a PEFT adapter, or a file for llama.cpp and Ollama."),
    ] = "merged",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Of the stored weights. [default: that of training; float16 for gguf]"),
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="TYPE", help="For gguf: Q8_0, Q4_K_M and so on.")] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For gguf: llama.cpp's folder, if its tools are not on PATH.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to this new repository on the Hugging Face hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let everyone see that repository.")] = False,
    base: Base = None,
) -> None:
    """Write a model that other tools load."""
    if not to and not push:
        raise InputError("say where the model goes: --to DIR, --push OWNER/NAME, or both")

    from areno.export import ExportError
    from areno.export import export as export_run
    from areno.export.hub import UploadError
    from areno.runs.folder import user_path
    from areno.trainer.reopen import result_of

    try:
        with result_of(run, base) as folder, nullcontext("") if to else TemporaryDirectory(prefix="areno-") as scratch:
            target = user_path(to or Path(scratch, "model"))
            address = export_run(
                folder, target, form, dtype=dtype, quantize=quantize, llama_cpp=llama_cpp, push=push, public=public
            )
    except ExportError as error:
        tell(f"error: {error}. Nothing was exported")
        raise typer.Exit(1) from None
    except UploadError as error:
        tell(f"error: {error}" + (f"\nThe model is in {target}, and `hf upload` can send it from there" if to else ""))
        raise typer.Exit(1) from None
    if to:
        print(target / "model.gguf" if form == "gguf" else target)
    if address:
        print(address)
