"""Turns Ctrl-C and SIGTERM into an orderly stop, also where they reach every process of a job at once."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SAME_PRESS_SECONDS = 0.5  # `timeout` sends its signal twice: to the command, and to its group
_CAN_WAIT_FOR_SIGNALS = hasattr(signal, "sigwaitinfo")  # not on macOS or Windows


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes `except Exception`. Unlike that one, Lightning lets it through."""

    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__(number, advice)
        self.number, self.advice = number, advice

    def as_builtin(self) -> KeyboardInterrupt | InterruptedError:
        if self.number == signal.SIGINT:
            return KeyboardInterrupt(self.advice)
        return InterruptedError("; ".join(filter(None, ["stopped by SIGTERM", self.advice])))


class StopRequest(Callback):
    """Handles both signals inside `listening()`, and must then be among a Trainer's callbacks.

    Args:
        deferred: Only note the signal, for the job to act on. A second Ctrl-C still stops it at once.
        forward: Called at the first signal.
    """

    def __init__(self, deferred: bool, forward: Callable[[], None] | None = None) -> None:
        self.deferred, self.forward = deferred, forward
        self.number = 0  # of the first signal
        self._received_at = 0.0
        self._handled: list[signal.Signals] = []

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.getsignal(number) for number in _SIGNALS if on_main_thread}
        # An ignored signal stays so, as in a shell's background job.
        self._handled = [number for number, handler in before.items() if handler not in (signal.SIG_IGN, None)]
        try:
            self._install()
            yield self
        except SIGTERMException:  # Lightning's, for a signal just before the first hook. It would report success.
            raise Stopped(signal.SIGTERM) from None
        finally:
            for number in self._handled:
                signal.signal(number, before[number])

    def agreed(self, trainer: Trainer) -> bool:
        """Whether any rank was signalled. All ranks must ask together."""
        if not trainer.strategy.reduce_boolean_decision(bool(self.number), all=False):
            return False
        self.number = self.number or signal.SIGTERM
        return True

    # Lightning has put its own SIGTERM handler in front, which does not save and can leave ranks waiting.
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install()

    def _install(self) -> None:
        for number in self._handled:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self._received_at = number, time.monotonic()
            if not self.deferred:
                raise Stopped(number)
            if self.forward:
                self.forward()
            if number == signal.SIGINT:
                with suppress(OSError):  # `print` must not be entered twice
                    os.write(2, b"\nsaving before the stop; press Ctrl-C again to stop at once\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SAME_PRESS_SECONDS:
            raise Stopped(number)


def silence_piped_bars(trainer: Trainer) -> None:
    """The signal also ends `tee` in a pipeline, and a bar that wrote to it would fail before the step is saved."""
    bars = trainer.progress_bar_callback
    if isinstance(bars, TQDMProgressBar) and not sys.stdout.isatty():
        bars.disable()
        for name in ("train_progress_bar", "val_progress_bar"):
            with suppress(TypeError):  # it has not been made yet
                getattr(bars, name).disable = True


@contextmanager
def signals_held() -> Iterator[None]:
    """Start loader workers in here. They inherit the mask, so no signal ends one before `shield_worker` has run."""
    if not _CAN_WAIT_FOR_SIGNALS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(worker: int) -> None:
    """A `worker_init_fn`. The run needs its workers to finish a step, so only its own SIGTERM ends them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _CAN_WAIT_FOR_SIGNALS:
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # for a library's thread that lacks the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_at_parents_signal, daemon=True).start()


def _exit_at_parents_signal() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)
