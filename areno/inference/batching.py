"""The sampler's loop: rows take slots in the cache as these fall free, and advance together a token at a time.

The cache has a few areas for prompts, and after them one for each slot:

    [prompt] [prompt] ...  [slot 0's own tokens] [slot 1's] ...

A group of rows with one prompt reads it once, into one area. A finished row stays where it is until its slot or that
area is needed, and a later request that extends its tokens goes on from there.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from areno.inference.completion import Completion, Request, Sampling
from areno.inference.decoder import Decoder
from areno.ops.decoding import choose
from areno.ops.decoding.cache import NEW, PAST, Place

PROMPT_TOKENS = 4096
"""In one pass, with padding. A longer prompt goes alone."""
STEPS_AHEAD = {"cuda": 8}
"""How many steps the host queues before it looks at their tokens. A row that ends in between idles."""
REFILL = 1 / 8
"""The share of slots that must be free before more prompts are read, since all other rows wait for that."""

Finished = Iterator[tuple[Request, Completion]]


@dataclass(eq=False)
class _Row:
    request: Request
    place: Place
    draws: Tensor
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def cached(self) -> int:
        """Once it has a token. The last one is yet to pass through the model."""
        return len(self.request.prompt) + len(self.ids) - 1

    def leads_to(self, request: Request, room: int) -> bool:
        prompt, count = request.prompt, len(self.request.prompt)
        if len(prompt) <= self.cached or len(prompt) + request.limit - self.place.prompt_length > room:
            return False
        return prompt[count : self.cached] == self.ids[:-1] and prompt[:count] == self.request.prompt


class Batcher:
    """What it keeps from one call to the next holds only while the weights stay as they are."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._steps_ahead = decoder, STEPS_AHEAD.get(decoder.device.type, 1)
        self._running: list[_Row] = []
        self._finished: list[_Row] = []
        self._room = 0

    def forget(self) -> None:
        self._running, self._finished = [], []
        self.decoder.cache.resize(0, 0)

    def complete(self, requests: Sequence[Request], sampling: Sampling, most_rows: int) -> Finished:
        """The requests come with the longest prompt first. Gives each as it ends."""
        resumed, fresh = [], defaultdict(list)
        for request in requests:
            if earlier := next((row for row in self._finished if row.leads_to(request, self._room)), None):
                self._finished.remove(earlier)
                resumed.append([self._row(request, earlier.place._replace(past=earlier.cached))])
            else:
                fresh[tuple(request.prompt)].append(request)
        yield from self._start(resumed, sampling)
        while self._running:
            yield from self._advance(sampling)
        if fresh:
            groups = [own[at : at + most_rows] for own in fresh.values() for at in range(0, len(own), most_rows)]
            yield from self._complete_afresh(deque(groups), sampling, min(most_rows, len(requests) - len(resumed)))

    def _complete_afresh(self, waiting: deque[list[Request]], sampling: Sampling, slots: int) -> Finished:
        width, areas = len(waiting[0][0].prompt), min(len(waiting), slots)
        self._finished, self._room = [], max(request.limit for group in waiting for request in group)
        self.decoder.cache.resize(areas * width + slots * self._room, slots)
        while waiting or self._running:
            free = sorted({*range(slots)} - {row.place.slot for row in self._running})
            if waiting and len(free) >= max(len(waiting[0]), REFILL * slots):
                starts = {*range(0, areas * width, width)} - {row.place.prompt_start for row in self._running}
                yield from self._start(self._seat(waiting, deque(free), sorted(starts), areas * width), sampling)
            else:
                yield from self._advance(sampling)

    def _seat(self, waiting: deque[list[Request]], free: deque[int], starts: list[int], own: int) -> list[list[_Row]]:
        """Takes as many groups from `waiting` as there are free slots for. The slots' areas begin at `own`."""
        groups = []
        for start in starts:
            if not waiting or len(waiting[0]) > len(free):
                break
            seats = [(request, free.popleft()) for request in waiting.popleft()]
            groups.append(
                [self._row(one, Place(slot, start, len(one.prompt), own + slot * self._room)) for one, slot in seats]
            )
        slots, areas = {row.place.slot for rows in groups for row in rows}, set(starts[: len(groups)])
        self._finished = [
            row for row in self._finished if row.place.slot not in slots and row.place.prompt_start not in areas
        ]
        return groups

    def _row(self, request: Request, place: Place) -> _Row:
        return _Row(request, place, request.draws(request.limit + self._steps_ahead))

    def _start(self, groups: list[list[_Row]], sampling: Sampling) -> Finished:
        """Reads what the cache lacks of each group's prompt, and gives every row its first token."""

        def piece(group: list[_Row]) -> list[int]:
            return group[0].request.prompt[group[0].place.past :]

        groups = sorted(groups, key=lambda group: -len(piece(group)))
        while groups:
            width = len(piece(groups[0]))
            now = [group for group in groups[: max(PROMPT_TOKENS // width, 1)] if 2 * len(piece(group)) > width]
            groups, rows = groups[len(now) :], [row for group in now for row in group]
            logits = self.decoder.read(list(map(piece, now)), [group[0].place for group in now])
            if others := [(group[0].place.slot, row.place.slot) for group in now for row in group[1:]]:
                self.decoder.cache.copy_states(*torch.tensor(others, device=logits.device).T)
            logits = logits[[number for number, group in enumerate(now) for _ in group]]
            draws = torch.stack([row.draws[0] for row in rows]).to(logits.device)
            yield from self._take(rows, [choose(logits, draws, sampling.temperature, sampling.top_p)], sampling)

    def _advance(self, sampling: Sampling) -> Finished:
        """A few steps for all running rows. In between, the device itself sees to it that those that end fall idle."""
        rows, self._running, decoder = self._running, [], self.decoder
        idle, device = decoder.rows_of_step(len(rows)) - len(rows), decoder.device
        table = decoder.table([row.place._replace(past=row.cached, new=1) for row in rows] + [Place()] * idle)
        left = [row.request.limit - len(row.ids) for row in rows] + [0] * idle
        steps = min(self._steps_ahead, max(left))
        goes_on = (torch.arange(1, steps + 1)[:, None] < torch.tensor(left)).to(device)
        draws = torch.stack([row.draws[len(row.ids) :][:steps] for row in rows] + [torch.ones(steps)] * idle, 1)
        tokens = torch.tensor([row.ids[-1] for row in rows] + [0] * idle, device=device)
        stop_ids, chosen = tokens.new_tensor(list(sampling.stop_ids)), []
        for own_draws, has_room in zip(draws.to(device), goes_on, strict=True):
            tokens, logprobs = choose(decoder.step(tokens, table), own_draws, sampling.temperature, sampling.top_p)
            chosen.append((tokens, logprobs))
            table[:, PAST] += table[:, NEW]
            table[:, NEW] *= has_room & (tokens[:, None] != stop_ids).all(1)
        yield from self._take(rows, chosen, sampling)

    def _take(self, rows: list[_Row], chosen: list[tuple[Tensor, Tensor]], sampling: Sampling) -> Finished:
        """Adds each step's tokens and log-probabilities to the rows. Those that have not ended are then running."""
        tokens, logprobs = (torch.stack(steps, 1).tolist() for steps in zip(*chosen, strict=True))
        for row, *own in zip(rows, tokens, logprobs, strict=False):
            for token, logprob in zip(*own, strict=True):
                row.ids.append(token)
                row.logprobs.append(logprob)
                if sampling.show:
                    sampling.show(token)
                if token in sampling.stop_ids or len(row.ids) == row.request.limit:
                    self._finished.append(row)
                    yield row.request, Completion([*row.ids], token not in sampling.stop_ids, row.logprobs)
                    break
            else:
                self._running.append(row)
