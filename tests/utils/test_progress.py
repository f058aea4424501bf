import io
import sys

import pytest

from qcflow.utils.progress import EtaEstimator, ProgressDisplay
from qcflow.utils.text import format_duration


def test_eta_is_weighted_by_cost():
    estimator = EtaEstimator({"large": 90.0, "small": 5.0, "other": 5.0}, worker_count=1)
    assert estimator.estimate_remaining_seconds(10) is None
    estimator.record_completion("large", 900)
    assert estimator.estimate_remaining_seconds(900) == pytest.approx(100)
    assert estimator.estimate_remaining_seconds(930) == pytest.approx(70)
    assert estimator.estimate_remaining_seconds(5000) > 0


def test_eta_credits_work_in_progress():
    estimator = EtaEstimator(dict.fromkeys(map(str, range(80)), 1.0), worker_count=8)
    estimator.record_completion("0", 100)
    assert estimator.estimate_remaining_seconds(100) == pytest.approx(900)


def test_eta_excludes_idle_time():
    estimator = EtaEstimator(dict.fromkeys(map(str, range(102)), 1.0), worker_count=1)
    estimator.record_completion("0", 10)
    assert estimator.estimate_remaining_seconds(5000) == pytest.approx(1000)


def test_eta_excludes_queue_time():
    estimator = EtaEstimator(dict.fromkeys(map(str, range(80)), 1.0))
    estimator.set_worker_count(8, elapsed_seconds=5000)
    estimator.record_completion("0", 100)
    assert estimator.estimate_remaining_seconds(5100) == pytest.approx(900)


@pytest.mark.parametrize(("seconds", "expected"), [(5, "5 s"), (600, "10 min"), (7500, "2 h 5 min")])
def test_duration_is_formatted_in_suitable_units(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_bar_on_terminal_and_plain_lines_otherwise(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    display = ProgressDisplay(quiet=False)
    with display.track_molecules({"C": 1.0, "O": 3.0}):
        display.set_worker_count(1)
        display.record_completion("O", "[/oops]", "failed", 30)
        display.refresh_bar()
    assert "[/oops]: failed" in stream.getvalue()
    assert "about 10 s left" in stream.getvalue()
    assert ("75%" in stream.getvalue()) == ("\x1b[" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("quiet", [True, False])
@pytest.mark.parametrize(("total_count", "expected"), [(4, "Fits: 3 of 4 in "), (None, "Fits: 3 in ")])
def test_track_count_shows_count_unless_quiet(monkeypatch, is_terminal, quiet, total_count, expected):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("qcflow.utils.progress._COUNT_LINE_INTERVAL_SECONDS", -1)
    with ProgressDisplay(quiet).track_count("Fits", total_count) as add_count:
        add_count(1)
        add_count(2)
    assert (expected in stream.getvalue()) == (not quiet)
    assert ("\x1b[" in stream.getvalue()) == (is_terminal and not quiet)
