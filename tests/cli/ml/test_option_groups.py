from dataclasses import dataclass
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from qcflow.cli.ml.option_groups import expand_option_groups, reject_options
from qcflow.errors import InputError


@dataclass(frozen=True)
class SearchOptions:
    """One option with an explicit name, and one whose name Typer derives."""

    trial_count: Annotated[int, typer.Option("--trials")] = 20
    shuffle: bool = True


def invoke_command(command, arguments):
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(expand_option_groups(command))
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_option_group_expands_in_place_and_arrives_as_dataclass():
    calls = []

    def record_call(*, seed: int = 0, search: SearchOptions, workers: int = 1):
        calls.append((seed, search, workers))

    invoke_command(record_call, ["--trials", "3", "--workers", "2"])
    assert calls == [(0, SearchOptions(trial_count=3, shuffle=True), 2)]
    help_words = invoke_command(record_call, ["--help"]).output.split()
    option_names = [word for word in help_words if word.startswith("--")]
    assert option_names == ["--seed", "--trials", "--shuffle", "--no-shuffle", "--workers", "--help"]


def test_reject_options_detects_explicit_default_value():
    def reject_trials(context: typer.Context, search: SearchOptions):
        reject_options(context, ["--trials"], "does not apply")

    assert invoke_command(reject_trials, ["--no-shuffle"]).exit_code == 0
    with pytest.raises(InputError, match="--trials does not apply"):
        invoke_command(reject_trials, ["--trials", "20"])
