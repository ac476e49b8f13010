"""Progress on standard error: a bar in a terminal or a notebook, and a line an epoch in a log."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from deeplayer.training.history import History

# A log also gets a line this often inside a long epoch, to show that the run is alive.
_SECONDS_A_LINE = 60.0
_BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left, {rate_fmt}{postfix}"


class _Log:
    """Standard error, ignoring failed writes: a closed pipe or a full disk must not end a run."""

    def __init__(self) -> None:
        self._stream: Any = sys.stderr

        self._is_file = self._stream is sys.__stderr__ and not self.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return bool(self._stream.isatty())
        return False

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._is_file:
                # Bytes left in the stream's buffer would fail again at exit, with status 120.
                self._stream.flush()
                os.write(self._stream.fileno(), text.encode(self._stream.encoding, "replace"))
            else:
                self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()


class Progress:
    """`examples` is an epoch's number, or `None` if that is not known until one has ended. With
    `steps`, the bar counts those."""

    def __init__(
        self,
        enabled: bool,
        epochs: int,
        examples: int | None,
        label: str = "",
        steps: int | None = None,
    ) -> None:
        self._log, self._steps, self._step = _Log(), steps, 0
        self._enabled = enabled and sys.stderr is not None
        self._epochs, self._examples, self.label = epochs, examples, label
        self._before, self._done, self._written = 0, 0, time.monotonic()
        self._bar: Any = None
        if self._enabled and (self._log.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            total = steps or (None if examples is None else epochs * examples)
            self._bar = tqdm(
                desc=self._format_label(0),
                total=total,
                unit=" steps" if steps else " examples",
                unit_scale=True,
                leave=False,
                dynamic_ncols=True,
                file=self._log,
                bar_format=None if total is None else _BAR,
            )

    def resume(self, epoch: int, done: int, step: int) -> None:
        self._write(f"{self.label}resuming from the checkpoint, after epoch {epoch}, step {step}")
        self._before, self._done, self._step = epoch * (self._examples or 0), done, step
        if self._bar is not None:
            self._bar.n = self._bar.last_print_n = self._bar.initial = self._count_done()

    def advance(self, epoch: int, done: int, loss: float, step: int) -> None:
        self._done, self._step = done, step
        if self._bar is not None:
            self._bar.set_description_str(self._format_label(epoch), refresh=False)
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update(self._count_done() - self._bar.n)
        elif self._enabled and time.monotonic() - self._written > _SECONDS_A_LINE:
            share = f"{done / self._examples:.0%}" if self._examples else f"{done:,} examples"
            self._write(f"{self._format_label(epoch)}  {share}  loss {loss:.4g}")

    def end_epoch(self, history: History) -> None:
        self._before += self._done
        if self._bar is not None and self._examples is None and not self._steps:
            # Expect more epochs like this one.
            left = self._epochs - len(history.loss)
            self._bar.total, self._bar.bar_format = self._before + left * self._done, _BAR
        if not self._enabled:
            return
        parts = [self._format_label(len(history.loss) - 1), f"loss {history.loss[-1]:.4g}"]
        if history.validation_loss:
            parts.append(f"validation loss {history.validation_loss[-1]:.4g}")
        if history.validation_accuracy:
            parts.append(f"accuracy {history.validation_accuracy[-1]:.2%}")
        for name, values in history.metrics.items():
            if len(values) == len(history.loss):
                parts.append(f"{name.replace('validation_', 'validation ', 1)} {values[-1]:.4g}")
        self._write("  ".join([*parts, f"{history.seconds[-1]:.2f} s"]))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _write(self, line: str) -> None:
        if self._enabled:
            if self._bar is None:
                self._log.write(f"{line}\n")
            else:
                self._bar.write(line, file=self._log)
            self._written = time.monotonic()

    def _count_done(self) -> int:
        return self._step if self._steps else self._before + self._done

    def _format_label(self, epoch: int) -> str:
        if self._steps:
            return f"{self.label}epoch {epoch + 1}, step {self._step}/{self._steps}"
        return f"{self.label}epoch {epoch + 1}/{self._epochs}"
