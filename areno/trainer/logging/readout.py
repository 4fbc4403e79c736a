"""Scalars on their way from the device to the host."""

import time

import torch
from torch import Tensor


class Readout:
    """A point in the device's queue of work, and the values that some scalars have there.

    Making one does not wait for the device. Reading one waits only until the device has come that far.
    """

    def __init__(self, device: torch.device, scalars: dict[str, Tensor]) -> None:
        on_gpu = device.type == "cuda"
        self._names = list(scalars)
        self._values = torch.stack(list(scalars.values())).to("cpu", non_blocking=on_gpu) if scalars else torch.empty(0)
        self.time = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self.event:
            self.event.record()

    def read(self) -> dict[str, float]:
        if self.event:
            self.event.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))

    def seconds_since(self, earlier: "Readout") -> float:
        """By the device's clock. Call `read` first."""
        if self.event and earlier.event:
            return earlier.event.elapsed_time(self.event) / 1000
        return self.time - earlier.time
