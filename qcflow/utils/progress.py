"""Progress output on standard error: a live bar on a terminal, and plain lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qcflow.utils.text import escape_unprintable, format_count, format_duration

if TYPE_CHECKING:
    import rich.progress

    from qcflow.resources import Resources

_MAX_LINE_COUNT = 200  # of plain lines for molecules with the status "done"
_COUNT_LINE_INTERVAL_SECONDS = 30


def print_warning(message: str) -> None:
    """Print a warning about the user's files. `quiet` does not suppress it."""
    print(f"Warning: {escape_unprintable(message)}", file=sys.stderr, flush=True)


def describe_workers(worker_count: int, worker_resources: "Resources") -> str:
    workers_text = format_count(worker_count, "GPU worker" if worker_resources.device == "gpu" else "worker")
    threads_text = format_count(worker_resources.threads, "thread")
    return f"{workers_text}, with {threads_text} and {worker_resources.memory_mb / 1000:.1f} GB each"


@dataclass(frozen=True)
class ProgressSnapshot:
    """The progress of a run at `timestamp`."""

    timestamp: float  # seconds since the epoch
    finished_count: int
    total_count: int
    elapsed_seconds: float
    remaining_seconds: float | None
    worker_count: int

    @property
    def age_seconds(self) -> float:
        return max(0.0, time.time() - self.timestamp)


class EtaEstimator:
    """Estimates the remaining time from the measured seconds per unit of `costs` (keyed by SMILES)."""

    def __init__(self, costs: Mapping[str, float], worker_count: int = 0) -> None:
        self.costs = costs
        self.total_cost = sum(costs.values())
        self.finished_count = 0
        self.finished_cost = 0.0
        self.worker_count = worker_count
        self._busy_seconds = 0.0
        # The integral of `worker_count` over time, up to its last change at `_last_resize_seconds`.
        self._available_worker_seconds = 0.0
        self._last_resize_seconds = 0.0

    def set_worker_count(self, worker_count: int, elapsed_seconds: float) -> None:
        self._available_worker_seconds += (elapsed_seconds - self._last_resize_seconds) * self.worker_count
        self.worker_count = worker_count
        self._last_resize_seconds = elapsed_seconds

    def record_completion(self, smiles: str, seconds: float) -> None:
        self.finished_count += 1
        self.finished_cost += self.costs[smiles]
        self._busy_seconds += seconds

    def estimate_remaining_seconds(self, elapsed_seconds: float) -> float | None:
        running_count = min(self.worker_count, len(self.costs) - self.finished_count)
        if not self._busy_seconds or not running_count:
            return None
        required_seconds = self._busy_seconds * (self.total_cost / self.finished_cost - 1)
        # Credit the time spent on running molecules, up to their estimated total; the excess was idle time.
        available_seconds = (
            self._available_worker_seconds + (elapsed_seconds - self._last_resize_seconds) * self.worker_count
        )
        in_progress_seconds = max(0.0, available_seconds - self._busy_seconds)
        running_total_seconds = required_seconds * running_count / (len(self.costs) - self.finished_count)
        return (
            max(required_seconds - min(in_progress_seconds, running_total_seconds), running_total_seconds / 2)
            / running_count
        )


class ProgressDisplay:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: rich.progress.Progress | None = None
        self._estimator = EtaEstimator({})
        self._start_time = time.monotonic()

    def print_message(self, message: str) -> None:
        if self._bar:
            self._bar.console.out(escape_unprintable(message), highlight=False)
        elif not self._quiet:
            print(escape_unprintable(message), file=sys.stderr, flush=True)

    @contextmanager
    def track_molecules(self, costs: Mapping[str, float]) -> Iterator[None]:
        """Show progress weighted by `costs`. `record_completion` and `refresh_bar` update the display."""
        self._estimator = EtaEstimator(costs)
        self._start_time = time.monotonic()
        with self._show_bar(self._format_status(), self._estimator.total_cost, auto_refresh=False):
            yield

    @contextmanager
    def track_count(self, label: str, total_count: int | None) -> Iterator[Callable[[int], None]]:
        """Show the progress of items of equal cost. Yield a function that adds to the finished count."""
        start_time = time.monotonic()
        last_line_time = start_time
        finished_count = 0

        def add_count(count: int) -> None:
            nonlocal finished_count, last_line_time
            finished_count += count
            now = time.monotonic()
            elapsed_seconds = now - start_time
            remaining_seconds = None
            if self._bar and total_count and finished_count:
                remaining_seconds = elapsed_seconds * (total_count / finished_count - 1)
            text = _format_progress(finished_count, total_count, elapsed_seconds, remaining_seconds)
            if self._bar:
                self._update_bar(finished_count, f"{label}: {text}", refresh=False)
            elif now - last_line_time > _COUNT_LINE_INTERVAL_SECONDS:
                last_line_time = now
                self.print_message(f"{label}: {text}")

        with self._show_bar(label, total_count, auto_refresh=True):
            yield add_count

    def set_worker_count(self, worker_count: int) -> None:
        self._estimator.set_worker_count(worker_count, time.monotonic() - self._start_time)

    def take_snapshot(self) -> ProgressSnapshot:
        estimator = self._estimator
        elapsed_seconds = time.monotonic() - self._start_time
        remaining_seconds = estimator.estimate_remaining_seconds(elapsed_seconds)
        return ProgressSnapshot(
            time.time(),
            estimator.finished_count,
            len(estimator.costs),
            elapsed_seconds,
            remaining_seconds,
            estimator.worker_count,
        )

    def record_completion(self, smiles: str, display_name: str, status: str, seconds: float) -> None:
        estimator = self._estimator
        estimator.record_completion(smiles, seconds)
        if self._bar:
            if status != "done":
                self.print_message(f"{display_name}: {status}")
        elif (
            status != "done" or estimator.finished_count % (1 + len(estimator.costs) // _MAX_LINE_COUNT) == 0
        ):
            self.print_message(f"{display_name}: {status} ({self._format_status()})")

    def refresh_bar(self) -> None:
        if self._bar:
            self._update_bar(self._estimator.finished_cost, self._format_status(), refresh=True)

    @contextmanager
    def _show_bar(self, description: str, total: float | None, *, auto_refresh: bool) -> Iterator[None]:
        if self._quiet or total == 0 or not sys.stderr.isatty():
            yield
            return
        with _create_bar(auto_refresh) as self._bar:
            self._bar.add_task(description, total=total)
            try:
                yield
            finally:
                self._bar = None

    def _update_bar(self, completed: float, description: str, *, refresh: bool) -> None:
        assert self._bar
        self._bar.update(self._bar.task_ids[0], completed=completed, description=description, refresh=refresh)

    def _format_status(self) -> str:
        estimator = self._estimator
        elapsed_seconds = time.monotonic() - self._start_time
        remaining_seconds = estimator.estimate_remaining_seconds(elapsed_seconds)
        return _format_progress(
            estimator.finished_count, len(estimator.costs), elapsed_seconds, remaining_seconds
        )


def _format_progress(
    finished_count: int, total_count: int | None, elapsed_seconds: float, remaining_seconds: float | None
) -> str:
    counts_text = f"{finished_count:,} of {total_count:,}" if total_count else f"{finished_count:,}"
    text = f"{counts_text} in {format_duration(elapsed_seconds)}"
    return text if remaining_seconds is None else f"{text}, about {format_duration(remaining_seconds)} left"


def _create_bar(auto_refresh: bool) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=auto_refresh,
        transient=True,
    )
