"""Tensors on their way from the device to the host."""

import torch
from torch import Tensor


class Download:
    """Starting one does not wait for the device. To `wait` is to wait for the work that was queued before, no more."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        on_gpu = device.type == "cuda"
        self._copies = [tensor.to("cpu", non_blocking=on_gpu) for tensor in tensors]
        self._arrived = torch.cuda.current_stream(device).record_event() if on_gpu else None

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
