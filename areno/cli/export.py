"""`areno export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from areno.cli.options import Base
from areno.notices import tell


def export(
    run: Annotated[Path, typer.Argument(help="A finished run's folder, its best/ or one of its checkpoints.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to make.")],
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
    base: Base = None,
) -> None:
    """Write a model that other tools load."""
    from areno.export import ExportError
    from areno.export import export as export_run
    from areno.runs.folder import user_path
    from areno.trainer.reopen import result_of

    to = user_path(to)
    try:
        with result_of(run, base) as folder:
            export_run(folder, to, form, dtype=dtype, quantize=quantize, llama_cpp=llama_cpp)
    except ExportError as error:
        tell(f"error: {error}. Nothing was exported")
        raise typer.Exit(1) from None
    print(to / "model.gguf" if form == "gguf" else to)
