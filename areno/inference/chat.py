"""A conversation with a model, in the very tokens that training would have used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from areno.data.images.attachments import Attachment
from areno.data.images.processor import Processor
from areno.errors import InputError
from areno.inference.completion import Completion
from areno.inference.generation import Sampler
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
        self.sampler = Sampler(self.model, cuda_graphs=saved.recipe.engine.cuda_graphs is not False)
        self.temperature, self.max_new_tokens = temperature, max_new_tokens
        self.opening = [{"role": "system", "content": system}] if system else []
        self.history: list[dict[str, Any]] = []

    def reply(self, text: str, show: Callable[[str], None], seed: int) -> bool:
        """Shows the answer piece by piece. Gives whether the model ended it, and not the length limit."""
        turn = {"role": "user", "content": text} | ({"images": self.images} if self.images and not self.history else {})
        [[sequence]] = self.encoder.encode([self.encoder.render_prompt([*self.opening, *self.history, turn])])
        prompt = sequence.ids.tolist()
        with self.writing(show) as write:
            completion = write(prompt, self.limit(prompt), seed, sequence.images)
        self.history += [turn, {"role": "assistant", "content": completion.text(self.encoder.tokenizer)}]
        return not completion.truncated

    def limit(self, prompt: list[int]) -> int:
        """The most tokens that may follow."""
        if (limit := min(self.max_new_tokens, room(self.model, [prompt]))) < 1:
            raise InputError(f"the conversation has {len(prompt):,} tokens, which fill the model's context")
        return limit

    @contextmanager
    def writing(self, show: Callable[[str], None]) -> Iterator[Callable[..., Completion]]:
        """Gives `write(prompt, limit, seed, images)`, which shows whole characters as they come."""

        def write(prompt: list[int], limit: int, seed: int, images: Sequence[Any] = ()) -> Completion:
            stream = DecodeStream(skip_special_tokens=False)

            def show_token(token: int) -> None:
                if token not in self.encoder.stop_ids:
                    show(stream.step(self.encoder.tokenizer.backend_tokenizer, token) or "")

            return complete([prompt], max_new_tokens=limit, seeds=[seed], images=[images], show=show_token)[0]

        options = {"stop_ids": self.encoder.stop_ids, "temperature": self.temperature}
        with autocast(self.model.device, self.dtype), self.sampler.sampling(**options) as complete:
            yield write
