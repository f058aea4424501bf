"""The command line: argument parsing and output. The rest of qcflow is imported when a command runs."""

from qcflow.cli.app import app, main

__all__ = ["app", "main"]
