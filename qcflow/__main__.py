"""`python -m qcflow`."""

from qcflow.cli import main

main()
