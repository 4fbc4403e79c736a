"""What `import areno` offers. Each function imports torch only when it is called."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from areno.errors import InputError
from areno.notices import showing_notices

if TYPE_CHECKING:
    import torch

    from areno.inference.completion import Completion
    from areno.recipe import Recipe


def train(
    recipe: str | Path | Mapping[str, Any] | Recipe,
    *,
    resume: bool = False,
    overwrite: bool = False,
    train_data: Iterable[Mapping[str, Any]] | None = None,
    eval_data: Iterable[Mapping[str, Any]] | None = None,
    rewards: Iterable[Callable[..., Any]] = (),
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
) -> Path:
    """Trains as the recipe says, and returns the run folder.

    Args:
        recipe: A YAML file, a bundled recipe's name, a mapping with the same keys, or a `Recipe`.
        resume: Go on from the run's last checkpoint, or from the start if it has none.
        overwrite: Replace a run that is already in the folder.
        train_data: Rows in place of `data.train`: dicts, a `datasets.Dataset` or a pandas DataFrame, in any layout
            that a file may have. The run folder keeps a copy.
        eval_data: The same, in place of `data.eval`.
        rewards: Functions `f(completion, row)` that give a number, or functions written for TRL, beside or in place
            of `grpo.rewards`.
        callbacks: Functions that each get every record of metrics.jsonl, as a dict. One that returns True ends the run
            as finished, with the weights of that record's step.

    Raises:
        InputError: The recipe, the data or the run folder is wrong.
        RunStoppedError: The run ended early: on a signal, a full disk, or a loss that stays non-finite.

    Example:
        run = areno.train(
            {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "train": {"steps": 20}, "output": "runs/capitals"},
            train_data=[{"prompt": "France", "response": "Paris"}, {"prompt": "Peru", "response": "Lima"}],
            callbacks=[lambda record: (record.get("loss") or 1) < 0.05],
        )
    """
    from areno.data.readers.memory import write_rows
    from areno.recipe.from_python import load_with

    given = {split: rows for split, rows in (("train", train_data), ("eval", eval_data)) if rows is not None}
    callbacks = _functions(callbacks, "callbacks")
    # A program that has set up logging gets areno's notices in its own way.
    notices = nullcontext() if logging.getLogger("areno").hasHandlers() else showing_notices()
    with notices, TemporaryDirectory() if given else nullcontext("") as scratch:
        drafts = {split: Path(scratch, f"{split}.jsonl") for split in given}
        checked = load_with(recipe, drafts, _functions(rewards, "rewards"))
        for split, rows in given.items():
            write_rows(rows, f"{split}_data", drafts[split])

        # The slow imports come last, so that a mistake shows at once.
        from areno.evaluation.report import write_report
        from areno.trainer.run import Hooks, run

        hooks = Hooks(callbacks, on_close=lambda folder: write_report([folder], folder / "report.html"))
        return run(checked, hooks, resume=resume, overwrite=overwrite)


def load(
    run: str | Path,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    tuned: bool = True,
    base: str | Path | None = None,
) -> Any:
    """The model that a run trained, ready to generate. Its tokenizer is in the run's final/.

    Args:
        run: A run folder, its final/ or best/, or one of its checkpoints.
        dtype: The default is the recipe's.
        device: The default is the accelerator, if there is one.
        tuned: False gives the model that the run started from.
        base: Where the run's base model is, if it has moved. It must have the weights that the run was trained on.

    Example:
        model, tokenizer = areno.load("runs/capitals"), AutoTokenizer.from_pretrained("runs/capitals/final")
        messages = [{"role": "user", "content": "Peru"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        print(tokenizer.decode(model.generate(**inputs.to(model.device), max_new_tokens=8)[0]))
    """
    from areno.models.load import load_run
    from areno.trainer.reopen import result_of

    with result_of(run, base, tuned=tuned) as folder:
        return load_run(folder, dtype=dtype, device=device, tuned=tuned)


def sample(
    model: Any,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    n: int = 1,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_ids: Iterable[int] = (),
    seed: int = 0,
) -> list[list[Completion]]:
    """For each prompt, `n` completions with their `.ids` and `.logprobs`, from the sampler that GRPO uses.

    Args:
        model: A transformers or PEFT model. One that is not patched is patched for the call, which takes a moment.
        prompts: Lists of token ids.
        max_new_tokens: A completion that reaches so many without a stop token is `.truncated`.
        n: How many for each prompt. They share one pass over it, and one copy of its keys and values.
        temperature: Divides the logits; 0 is greedy. The model's own generation settings are set aside.
        top_p: Only the likeliest tokens that together have this probability are sampled. The log-probabilities are
            those of the whole tempered distribution.
        stop_ids: A completion ends with the first of these, which it includes.
        seed: With the prompt's ids it decides the samples, whichever other prompts there are.

    Raises:
        InputError: An argument is out of range, or a prompt is not a list of the model's ids.

    Example:
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        [completions] = areno.sample(model, [ids], n=4, max_new_tokens=64, stop_ids=[tokenizer.eos_token_id])
        for completion in completions:
            print(sum(completion.logprobs), tokenizer.decode(completion.ids))
    """
    from areno.inference.sample import sample

    return sample(model, prompts, max_new_tokens, n, temperature, top_p, stop_ids, seed)


def _functions(given: Any, argument: str) -> list[Callable[..., Any]]:
    """A single one may go without its list, as in a recipe."""
    functions = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for function in functions:
        if not callable(function):
            raise InputError(f"{argument}: expected functions, got {function!r:.60}.")
    return functions
