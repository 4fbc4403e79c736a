"""llama.cpp's own tools: finding them, and running them. Imports no torch."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from areno.errors import InputError

CONVERTER = "convert_hf_to_gguf.py"
FILE_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

_HOW_TO_INSTALL = """Either of these provides it:
  conda create -p ./llama.cpp -c conda-forge llama.cpp=8646   (later conda-forge builds have no converter)
  git clone https://github.com/ggml-org/llama.cpp             (build it too, for --quantize and to run the model)
Then add --llama-cpp ./llama.cpp, or put its tools on PATH"""


@dataclass(frozen=True)
class LlamaCpp:
    folders: list[Path]

    @classmethod
    def at(cls, home: Path | None) -> "LlamaCpp":
        """The tools in `home`, a conda environment or a checkout, or else those on PATH."""
        return cls([home, home / "bin", home / "build" / "bin"] if home else list(map(Path, os.get_exec_path())))

    @classmethod
    def find(cls, home: Path | None, quantize: str | None) -> "LlamaCpp":
        """As `at`, and checks that all that an export needs is there."""
        tools, where = cls.at(home), f"in {home}" if home else "on PATH"
        if not tools.converter:
            raise InputError(f"a gguf export needs llama.cpp's {CONVERTER}, which is not {where}. {_HOW_TO_INSTALL}")
        needed = ["sentencepiece"] if (tools.converter.parent / "gguf-py").is_dir() else ["gguf", "sentencepiece"]
        if missing := [package for package in needed if find_spec(package) is None]:
            raise InputError(f"{CONVERTER} needs more packages. Run `pip install {' '.join(missing)}`")
        if quantize:
            if not (quantizer := tools.program("llama-quantize")):
                raise InputError(f"--quantize needs llama-quantize, which is not {where}. {_HOW_TO_INSTALL}")
            listing = subprocess.run([quantizer, "--help"], capture_output=True, text=True, check=False).stdout
            known = [words[2] for words in map(str.split, listing.splitlines()) if words[1:2] == ["or"]]
            if known and quantize.upper() not in known:
                raise InputError(f"--quantize: llama-quantize has no type {quantize!r}. It has {', '.join(known)}")
        return tools

    @property
    def converter(self) -> Path | None:
        places = (folder / CONVERTER for folder in self.folders)
        return next((place for place in places if os.access(place, os.R_OK)), None)

    def program(self, name: str) -> str | None:
        return shutil.which(name, path=os.pathsep.join(map(str, self.folders)))

    def convert(self, model: Path, to: Path, dtype: str, name: str, *flags: str) -> None:
        options = ["--outfile", to, "--outtype", FILE_TYPES[dtype], f"--model-name={name}", *flags]
        _run(CONVERTER, [sys.executable, self.converter, model, *options])

    def quantize(self, model: Path, to: Path, kind: str) -> None:
        _run("llama-quantize", [self.program("llama-quantize"), model, to, kind.upper()])

    def next_logits(self, model: Path, prompt: str) -> tuple[list[int], NDArray[np.float32]] | None:
        """The prompt's ids and the logits after them, as llama.cpp computes them. None without llama-debug."""
        if not (debug := self.program("llama-debug")):
            return None
        with TemporaryDirectory() as scratch:
            options = ["--ctx-size", 1024, "--no-escape", "--save-logits", "--logits-output-dir", scratch]
            _run("llama-debug", [debug, "--model", model, "--prompt", prompt, *options])
            stem = Path(scratch, f"llamacpp-{model.stem}")
            return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def _run(name: str, command: list[object]) -> None:
    """A tool fails on a model or tokenizer that its version does not know, and its last lines say which."""
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        causes = [line for line in lines[:-3] if "error loading model" in line]  # more lines follow that one
        last_lines = "\n".join(f"  {line}" for line in [*causes[:1], *lines[-3:]])
        raise InputError(
            f"{name} ended with status {done.returncode}:\n{last_lines}\n"
            "If this llama.cpp does not know the model, a newer one may. --format merged does not need it"
        )
