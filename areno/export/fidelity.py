"""Whether two forms of a model compute the same function, judged by their logits on one prompt."""

from pathlib import Path

from torch import Tensor
from transformers import AutoTokenizer

from areno.export import ExportError
from areno.models.saved import SavedModel

SAME = 1e-3
"""The most that two float32 computations of one function differ by."""


def probe(saved: SavedModel) -> tuple[str, list[int]]:
    """A short text that uses the tokens which the run added, and its ids."""
    text = " ".join(["What comes after 1, 2 and 3? Answer in one word:", *saved.recipe.model.added_tokens[:16]])
    return text, saved.encoder.tokenizer(text)["input_ids"]


def distance(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference, as a share of that of `expected`. A shift of all logits is none."""
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = SAME) -> float:
    error = distance(found, expected)
    if not error <= tolerance:  # which also refuses NaN
        raise ExportError(f"{what} changed the logits by {error:.1e} of their spread, where {tolerance:.0e} is allowed")
    return error


def check_tokenizer(saved: SavedModel, folder: Path) -> None:
    """The saved tokenizer and chat template must give the ids that training used."""
    recipe, messages = saved.recipe, [{"role": "user", "content": probe(saved)[0]}]
    written = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    options = {"add_generation_prompt": True, "return_dict": False, **recipe.data.template_options}
    found, expected = (own.apply_chat_template(messages, **options) for own in (written, saved.encoder.tokenizer))
    if found != expected:
        raise ExportError("the saved tokenizer and chat template give other ids than those of training")
