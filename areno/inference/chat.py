"""A conversation with a model, in the very tokens that training would have used."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream
from torch import Tensor

from areno.data import Encoder
from areno.data.images.attachments import Attachment
from areno.data.images.processor import Processor
from areno.errors import InputError
from areno.inference.generation import Completion, generate
from areno.inference.questions import room
from areno.models.precision import autocast
from areno.models.saved import SavedModel


class Chat:
    def __init__(
        self,
        saved: SavedModel,
        *,
        system: str | None,
        temperature: float,
        max_new_tokens: int,
        images: Sequence[Path] = (),
    ) -> None:
        """The `images` open the first question of each conversation."""
        processor, most = Processor(saved.recipe.model), saved.recipe.data.max_pixels
        self.images = [processor.shown(Attachment(0, str(path)), Path.cwd(), most) for path in images]
        self.model, self.encoder, self.dtype = saved.load(), saved.encoder, saved.dtype
        self.temperature, self.max_new_tokens = temperature, max_new_tokens
        self.opening = [{"role": "system", "content": system}] if system else []
        self.history: list[dict[str, Any]] = []

    def reply(self, text: str, show: Callable[[str], None], seed: int) -> bool:
        """Shows the answer piece by piece. Gives whether the model ended it, and not the length limit."""
        turn = {"role": "user", "content": text} | ({"images": self.images} if self.images and not self.history else {})
        [[sequence]] = self.encoder.encode([self.encoder.render_prompt([*self.opening, *self.history, turn])])
        prompt = sequence.ids.tolist()
        completion = self.write(prompt, self.limit(prompt), show, seed, sequence.images)
        self.history += [turn, {"role": "assistant", "content": completion.text(self.encoder.tokenizer)}]
        return not completion.truncated

    def limit(self, prompt: list[int]) -> int:
        """The most tokens that may follow."""
        if (limit := min(self.max_new_tokens, room(self.model, [prompt]))) < 1:
            raise InputError(f"the conversation has {len(prompt):,} tokens, which fill the model's context")
        return limit

    def write(
        self, prompt: list[int], limit: int, show: Callable[[str], None], seed: int, images: Sequence[Any] = ()
    ) -> Completion:
        with autocast(self.model.device, self.dtype):
            (completion,) = generate(
                self.model,
                [prompt],
                stop_ids=self.encoder.stop_ids,
                max_new_tokens=limit,
                temperature=self.temperature,
                seeds=[seed],
                images=[images],
                streamer=_Streamer(self.encoder, show),
            )
        return completion


class _Streamer:
    """Takes tokens from transformers' `generate`, and passes on whole characters."""

    def __init__(self, encoder: Encoder, show: Callable[[str], None]) -> None:
        self._encoder, self._show = encoder, show
        self._stream: Any = None
        self._ended = False  # on a GPU, `generate` may run a step past the stop token

    def put(self, tokens: Tensor) -> None:
        if self._stream is None:  # the first call brings the prompt
            self._stream = DecodeStream(skip_special_tokens=False)
        elif self._ended or int(tokens) in self._encoder.stop_ids:
            self._ended = True
        else:
            self._show(self._stream.step(self._encoder.tokenizer.backend_tokenizer, int(tokens)) or "")

    def end(self) -> None:
        pass
