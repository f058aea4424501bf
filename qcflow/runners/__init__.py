"""Run, retry and submit: the operations shared by the Python API and the command line."""
