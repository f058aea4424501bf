"""The options that the machine-learning commands share, and their executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from qcflow.errors import InputError

T = TypeVar("T")

MODEL_NAMES = (
    "default, adaboost, gbt, lightgbm, rf, xgboost, svm-linear, svm-rbf, mlp, dnn, linear, knn, gcn, gat"
)
PAIR_MODEL_NAMES = "pair-ridge, pair-svr, pair-knn"
SCHEME_NAMES = "logo-extrapolation (or logo), loo-extrapolation, loo-interpolation"
FEATURE_NAMES = (
    "default, a set from 1.1 to 4.1, or blocks joined by +, as in default+xtb; "
    "for a pair model, physical, fingerprints or both"
)

DataPaths = Annotated[list[Path], Argument(metavar="DATA", help="Projects, or tables of SMILES and labels.")]
ModelDirectory = Annotated[Path, Argument(metavar="MODEL", help="A directory written by `qcflow train`.")]
Targets = Annotated[list[str], Option("--target", metavar="COLUMN", help="A target column; may be repeated.")]
TestFraction = Annotated[float, Option(metavar="F", help="The fraction of rows held out for scoring.")]
Seed = Annotated[int, Option(min=0, max=2**30, metavar="N", help="The random seed.")]
RecipeFilter = Annotated[
    str | None, Option("--recipe", metavar="R", help="Use only this recipe's results, if there are several.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]


@dataclass(eq=False, repr=False)
class TuningOptions:
    """The budget of the hyperparameter search."""

    trials: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Hyperparameter search trials. Default: 20; 300 for a pair model; 0 for `evaluate` on one "
            "test set. The default model needs no tuning.",
        ),
    ] = None
    tuning_molecules: Annotated[
        int, Option(min=10, metavar="N", help="Tune on at most this many molecules.")
    ] = 4000


def parse_hyperparameters(assignments: list[str]) -> dict[str, float]:
    params: dict[str, float] = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        try:
            params[name] = float(value)
        except ValueError:
            raise InputError(f"--param takes NAME=NUMBER, not '{assignment}'") from None
    return params


class _LazyExecutor(Executor):
    """Creates the executor on the first `submit`: start-up takes seconds, and cached work needs none."""

    def __init__(self, create_executor: Callable[[], Executor]) -> None:
        self._create_executor = create_executor
        self._executor: Executor | None = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self._executor = self._executor or self._create_executor()
        return self._executor.submit(fn, *args, **kwargs)


@contextmanager
def open_executor(worker_count: int | None) -> Iterator[Executor | None]:
    """Yield an executor on a local Dask cluster, or None if there would be only one worker."""
    from qcflow.cluster.hardware import detect_hardware
    from qcflow.cluster.local import local_executor

    if (worker_count or detect_hardware().core_count) == 1:
        yield None
        return
    with ExitStack() as stack:
        yield _LazyExecutor(lambda: stack.enter_context(local_executor(worker_count)))
