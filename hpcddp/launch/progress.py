"""Where a rank is in its work, for whoever asks during a stall."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

_COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/async_compile.py")
_COMPILER_PROGRAMS = ("neuronx-cc", "walrus_driver", "neuron_parallel_compile")


class Progress:
    def __init__(self) -> None:
        self.step = 0
        self.phase = "start-up"
        self._marked = time.monotonic()
        self._patient = False
        self._thread = threading.get_ident()

    def mark(self, phase: str, step: int | None = None) -> None:
        self.phase, self._marked = phase, time.monotonic()
        if step is not None:
            self.step = step

    @contextmanager
    def long(self, phase: str) -> Iterator[None]:
        """Work of this rank's own that counts as progress however long it takes."""
        before = self._patient
        self.mark(phase)
        self._patient = True
        try:
            yield
        finally:
            self.mark(f"after {phase}")
            self._patient = before

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._patient else time.monotonic() - self._marked

    def status(self) -> dict[str, Any]:
        """Called from another thread."""
        frame = sys._current_frames().get(self._thread)  # noqa: SLF001  # documented, despite its name
        stack = [(entry.filename, entry.lineno, entry.name) for entry in traceback.extract_stack(frame)]
        if any(file.endswith(_COMPILER_FILES) for file, _, _ in stack) or _compiler_is_running():
            self._marked = time.monotonic()
        return {
            "step": self.step,
            "phase": self.phase,
            "idle": self.idle_seconds,
            "cpu": time.process_time(),
            "stack": stack[-40:],
        }


def _compiler_is_running() -> bool:
    for child in psutil.Process().children(recursive=True):
        try:
            if any(word.endswith(_COMPILER_PROGRAMS) for word in child.cmdline()[:2]):
                return True
        except psutil.Error:
            continue
    return False
