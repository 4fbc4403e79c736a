"""The sampler's loop: rows take slots in the cache as these fall free, and advance together a token at a time.

The cache has a few areas for prompts, and after them one for each slot:

    [prompt] [prompt] ...  [slot 0's own tokens] [slot 1's] ...

Where requests have to wait, there are more slots than a step has rows. Prompts are then read ahead into the spare ones,
many in a pass, so that a row is ready whenever another ends.

A group of rows with one prompt reads it once, into one area. A finished row stays where it is until its slot or that
area is needed, and a later request that extends its tokens goes on from there.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from areno.inference.completion import Completion, Request, Sampling
from areno.inference.decoder import Decoder
from areno.ops.decoding import choose
from areno.ops.decoding.cache import NEW, PAST, Place
from areno.ops.download import Download

PROMPT_TOKENS = 8192
"""In one pass, with padding. A longer prompt goes alone."""
STEPS_AT_ONCE = {"cuda": 4}
"""So many steps' tokens go to the host together. It queues as many more before it looks, and ended rows idle."""
STEPS_MEANWHILE = {"cuda": 16}
"""How many it queues before it reads more prompts. They fill the time that it takes to launch that pass."""
IDLE_SHARE = 1 / 16
"""Of the rows. When so many have ended, the host chooses a step's rows anew, for which the device has to wait."""
SPARE_SLOTS = 1 / 4
"""For each row of a step. More prompts are read when no row is left ready."""

Finished = Iterator[tuple[Request, Completion]]


@dataclass(eq=False)
class _Row:
    request: Request
    place: Place
    draws: list[float]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_ended: bool = False

    @property
    def cached(self) -> int:
        """Once it has a token. The last one is yet to pass through the model."""
        return len(self.request.prompt) + len(self.ids) - 1

    def extend(self, tokens: list[int], logprobs: list[float], sampling: Sampling) -> Completion | None:
        """Takes the tokens up to its last, and gives its completion if that is among them."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.ids.append(token)
            self.logprobs.append(logprob)
            if sampling.show:
                sampling.show(token)
            if token in sampling.stop_ids or len(self.ids) == self.request.limit:
                self.has_ended = True
                return Completion([*self.ids], token not in sampling.stop_ids, self.logprobs)
        return None

    def leads_to(self, request: Request, room: int) -> bool:
        prompt, count = request.prompt, len(self.request.prompt)
        if len(prompt) <= self.cached or len(prompt) + request.limit - self.place.prompt_length > room:
            return False
        return prompt[count : self.cached] == self.ids[:-1] and prompt[:count] == self.request.prompt


class _Queued:
    """Tokens and their log-probabilities, for each step and row, on their way from a device that may still be busy."""

    def __init__(self, rows: list[_Row], steps: list[tuple[Tensor, Tensor]]) -> None:
        self.rows, self._columns = rows, Download(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))

    def __iter__(self) -> Iterator[tuple[_Row, list[int], list[float]]]:
        return zip(self.rows, *(column.tolist() for column in self._columns.wait()), strict=False)


class Batcher:
    """What it keeps from one call to the next holds only while the weights stay as they are."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._steps_at_once = decoder, STEPS_AT_ONCE.get(decoder.device.type, 1)
        self._steps_meanwhile = STEPS_MEANWHILE.get(decoder.device.type, 0)
        self._running: list[_Row] = []
        self._finished: list[_Row] = []
        self._room = self._most_rows = 0

    def forget(self) -> None:
        self._running, self._finished = [], []
        self.decoder.cache.resize(0, 0)

    def complete(self, requests: Sequence[Request], sampling: Sampling, most_rows: int) -> Finished:
        """The requests come with the longest prompt first. Gives each as it ends."""
        resumed, fresh, self._most_rows = [], defaultdict(list), most_rows
        for request in requests:
            if earlier := next((row for row in self._finished if row.leads_to(request, self._room)), None):
                self._finished.remove(earlier)
                resumed.append([self._row(request, earlier.place._replace(past=earlier.cached))])
            else:
                fresh[tuple(request.prompt)].append(request)
        yield from self._take(self._start(resumed, sampling), sampling)
        while self._running:
            yield from self._until_some_end(sampling)
        if fresh:
            groups = [own[at : at + most_rows] for own in fresh.values() for at in range(0, len(own), most_rows)]
            yield from self._complete_afresh(deque(groups), sampling)

    def _complete_afresh(self, waiting: deque[list[Request]], sampling: Sampling) -> Finished:
        slots = min(int(self._most_rows * (1 + SPARE_SLOTS)), sum(map(len, waiting)))
        width, areas = len(waiting[0][0].prompt), min(len(waiting), slots)
        self._finished, self._room = [], max(request.limit for group in waiting for request in group)
        self.decoder.cache.resize(areas * width + slots * self._room, slots)
        while waiting or self._running:
            free = sorted({*range(slots)} - {row.place.slot for row in self._running})
            if waiting and len(free) >= max(len(waiting[0]), slots - self._most_rows):
                starts = {*range(0, areas * width, width)} - {row.place.prompt_start for row in self._running}
                groups = self._seat(waiting, deque(free), sorted(starts), areas * width)
                meanwhile = islice(self._advance(sampling), self._steps_meanwhile // self._steps_at_once)
                yield from self._take([*meanwhile, *self._start(groups, sampling)], sampling)
            else:
                yield from self._until_some_end(sampling)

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
        return _Row(request, place, request.draws(request.limit).tolist())

    def _start(self, groups: list[list[_Row]], sampling: Sampling) -> list[_Queued]:
        """Reads what the cache lacks of each group's prompt, and gives every row its first token."""

        def piece(group: list[_Row]) -> list[int]:
            return group[0].request.prompt[group[0].place.past :]

        groups, decoder, queued = sorted(groups, key=lambda group: -len(piece(group))), self.decoder, []
        while groups:
            width = len(piece(groups[0]))
            now = [group for group in groups[: max(PROMPT_TOKENS // width, 1)] if 2 * len(piece(group)) > width]
            groups, rows = groups[len(now) :], list(chain(*now))
            logits = decoder.read(list(map(piece, now)), [group[0].place for group in now])
            if others := [(group[0].place.slot, row.place.slot) for group in now for row in group[1:]]:
                decoder.cache.copy_states(*decoder.sent(others).T)
                logits = logits[decoder.sent([number for number, group in enumerate(now) for _ in group])]
            draws = decoder.sent([row.draws[0] for row in rows], torch.float32)
            self._running += rows
            queued.append(_Queued(rows, [choose(logits, draws, sampling.temperature, sampling.top_p)]))
        return queued

    def _until_some_end(self, sampling: Sampling) -> Finished:
        """Then others may take their places, or the rest a smaller step. Up to there, the device never waits."""
        fewest, behind = len(self._running) * (1 - IDLE_SHARE), []
        for queued in self._advance(sampling):
            behind.append(queued)
            if len(behind) > 1 or self._steps_at_once == 1:  # a CPU has nothing to do meanwhile
                yield from self._take([behind.pop(0)], sampling)
            if len(self._running) <= fewest:
                break
        yield from self._take(behind, sampling)

    def _advance(self, sampling: Sampling) -> Iterator[_Queued]:
        """Queues a few steps of the furthest rows at a time. The device itself sees to it that those that end idle."""
        rows, decoder = sorted(self._running, key=lambda row: -len(row.ids))[: self._most_rows], self.decoder
        if not rows:
            return
        idle = decoder.rows_of_step(len(rows)) - len(rows)
        table = decoder.table([row.place._replace(past=row.cached, new=1) for row in rows] + [Place()] * idle)
        draws = [row.draws[len(row.ids) :] for row in rows] + [[]] * idle
        tokens, left = decoder.sent([[row.ids[-1] for row in rows] + [0] * idle, list(map(len, draws))])
        stop_ids, by_step = decoder.sent(list(sampling.stop_ids)), zip_longest(*draws, fillvalue=1.0)
        while next_draws := list(islice(by_step, self._steps_at_once)):
            chosen, goes_on = [], torch.arange(1, len(next_draws) + 1, device=decoder.device)[:, None] < left
            for own_draws, has_room in zip(decoder.sent(next_draws, torch.float32), goes_on, strict=True):
                tokens, logprobs = choose(decoder.step(tokens, table), own_draws, sampling.temperature, sampling.top_p)
                chosen.append((tokens, logprobs))
                table[:, PAST].add_(table[:, NEW])
                table[:, NEW].mul_(has_room & (tokens[:, None] != stop_ids).all(1))
            left -= len(next_draws)
            yield _Queued(rows, chosen)

    def _take(self, queued: list[_Queued], sampling: Sampling) -> Finished:
        """Waits for the tokens, and adds them to their rows."""
        for row, tokens, logprobs in chain(*queued):
            if not row.has_ended and (completion := row.extend(tokens, logprobs, sampling)):
                self._running.remove(row)
                self._finished.append(row)
                yield row.request, completion
