"""Checks for the optional dependencies (extras)."""

from importlib.util import find_spec

from qcflow.errors import InputError

_MODULES_BY_EXTRA = {
    "ml": ("sklearn", "lightgbm", "xgboost", "optuna", "shap", "matplotlib"),
    "gnn": ("torch", "torch_geometric"),
}


class MissingExtraError(InputError, ImportError):
    """A feature was used whose optional dependencies are not installed."""


def is_extra_installed(extra: str) -> bool:
    return all(map(find_spec, _MODULES_BY_EXTRA[extra]))


def require_extra(extra: str, purpose: str) -> None:
    if not is_extra_installed(extra):
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra: in qcflow's source directory, pip install '.[{extra}]'"
        )
