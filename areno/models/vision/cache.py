"""Images' features, kept for the length of a run in a file that the system removes when the process ends."""

import os
import tempfile
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from shutil import disk_usage
from threading import Lock

import torch
from torch import Tensor


class FeatureCache:
    """It fills up, and then stays as it is. Epochs go round all images, so any that were evicted would miss next time.

    Any thread may call it.
    """

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._places: dict[Hashable, tuple[int, torch.Size, torch.dtype]] = {}
        self._lock, self.room = Lock(), 0.0
        with suppress(OSError):  # without a cache, features are computed again
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            self.room = min(most_bytes, disk_usage(folder).free / 4)  # checkpoints need the disk more

    def put(self, key: Hashable, features: Tensor) -> None:
        if features.nbytes > self.room:
            return
        content = features.cpu().flatten().view(torch.uint8).numpy().data
        with self._lock, suppress(OSError):
            if key not in self._places and features.nbytes <= self.room:
                self.room -= features.nbytes
                start = self._file.seek(0, os.SEEK_END)
                if self._file.write(content) == features.nbytes:
                    self._places[key] = start, features.shape, features.dtype

    def get(self, key: Hashable) -> Tensor | None:
        if key not in self._places:
            return None
        start, shape, dtype = self._places[key]
        features = torch.empty(shape, dtype=dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(features.flatten().view(torch.uint8).numpy().data)
        return features
