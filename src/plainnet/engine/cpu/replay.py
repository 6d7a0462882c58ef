"""Run the same kernels again without the Python between them, which is a tenth of the time for one image."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Workspace

_MOST_RECORDINGS = 4


class Replays(threading.local):
    """Each calling thread has its own, since a recording's buffers are at fixed addresses."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, tuple[Workspace, Tensor, Tensor] | None] = {}

    def run(self, key: Hashable, maps: Tensor, work: Callable[[Tensor, Workspace], Tensor], usual: Workspace) -> Tensor:
        """`work(maps, workspace)`, which must do nothing but launch kernels, and the same ones for the same `key`.

        The result lasts until the next call. A key is recorded when it comes a second time.
        """
        is_known = key in self._recordings
        recording = self._recordings.pop(key, None)
        if not is_known:
            result = work(maps, usual)
        elif recording is None:
            workspace = Workspace(recording=True)
            with torch.inference_mode(False), torch.no_grad():  # later calls may be in either mode
                source = workspace.empty(*maps.shape).copy_(maps)
                result = work(source, workspace)
            recording = workspace, source, result
        else:
            workspace, source, result = recording
            source.copy_(maps)
            for launch in workspace.launches or ():
                threads.start(*launch)
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return result
