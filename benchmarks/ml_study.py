"""The three experiments of J. Mater. Chem. C, doi:10.1039/d5tc04408a, on public data instead of the paper's.

DATA contains ocelot.csv (Bhat et al., doi:10.1039/d2sc04676h) for the diverse set, thiophene_dimers.csv
(Abarbanel and Hutchison, J. Chem. Phys. 2021, 155, 054106) for the narrow family, and yang.csv (Yang et al.,
J. Chem. Theory Comput. 2024, 20, 10633) for augmentation. The default sizes are far smaller than the paper's,
and nothing is tuned without --trials. An interrupted run resumes from its cached fits.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import pandas

from qcflow import ml
from qcflow.cli.ml.options import open_executor

LAMBDA_TARGETS = ["lambda_h_ev", "lambda_e_ev"]
HOLE_TARGET = "lambda_h_ev"
SCORE_COLUMNS = ["mae", "r2"]


def compare_representations(options: argparse.Namespace, evaluate: partial[ml.Evaluation]) -> None:
    """Evaluate every feature set with every model, on diverse molecules."""
    grid = evaluate(
        options.data / "ocelot.csv",
        LAMBDA_TARGETS,
        options.output / "grid",
        models="all",
        features="all",
        subsample=options.grid,
    ).grid
    for target, target_scores in grid.groupby("target", sort=False):
        print(
            target,
            "MAE",
            target_scores.pivot(index="features", columns="model", values="mae")
            .round(3)
            .to_string(na_rep=""),
        )


def compare_diversity(options: argparse.Namespace, evaluate: partial[ml.Evaluation]) -> None:
    """Compare a narrow family, an equally large diverse set, and the family split by first monomer."""
    diverse_data = ml.load_data(options.data / "ocelot.csv", HOLE_TARGET)
    narrow_data = ml.load_data(options.data / "thiophene_dimers.csv", HOLE_TARGET)
    grouped_data = ml.load_data(options.data / "thiophene_dimers.csv", HOLE_TARGET, group="monomer_1")
    for name, data in {
        "diverse": diverse_data,
        "narrow": narrow_data,
        "narrow-by-monomer": grouped_data,
    }.items():
        result = evaluate(data, output=options.output / name, models=options.models, subsample=options.family)
        print(f"{name}: mean Tversky similarity {result.diversity['mean_tversky'].mean():.3f}")
        print(result.grid.set_index("model")[SCORE_COLUMNS].round(3).to_string())


def compare_augmentation(options: argparse.Namespace, evaluate: partial[ml.Evaluation]) -> None:
    """Compare augmenting a fixed core set from another source with subsampling it, on one test set."""
    result = evaluate(
        options.data / "ocelot.csv",
        HOLE_TARGET,
        options.output / "augmentation",
        models=options.models,
        subsample=options.core,
        curve=True,
        augment=options.data / "yang.csv",
        sizes=options.added,
        mix_levels=True,
    )
    for curve, size_column in (
        (result.learning_curve, "train_rows"),
        (result.augmentation_curve, "added_rows"),
    ):
        print(
            pandas.pivot(curve, index=size_column, columns="model", values=SCORE_COLUMNS).round(3).to_string()
        )


if __name__ == "__main__":
    experiments = {
        "representations": compare_representations,
        "diversity": compare_diversity,
        "augmentation": compare_augmentation,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("output", type=Path, metavar="DIRECTORY")
    parser.add_argument("--only", choices=experiments, action="append", help="run only this experiment")
    parser.add_argument("--grid", type=int, default=1000, help="molecules for the grid")
    parser.add_argument(
        "--family", type=int, default=1486, help="molecules in the narrow and the diverse set"
    )
    parser.add_argument("--core", type=int, default=2500, help="molecules in the core set and its test set")
    parser.add_argument("--added", type=int, nargs="+", default=[500, 1000, 2000, 4000, 8000])
    parser.add_argument(
        "--models", nargs="+", default=["default", "lightgbm", "svm-rbf"], help="except in the grid"
    )
    parser.add_argument("--trials", type=int, default=0, help="Optuna trials for each fit")
    arguments = parser.parse_args()
    with open_executor(None) as executor:
        for experiment_name in arguments.only or experiments:
            start_time = time.monotonic()
            experiments[experiment_name](
                arguments, partial(ml.evaluate, search=ml.Search(arguments.trials), executor=executor)
            )
            print(f"{experiment_name}: {time.monotonic() - start_time:.0f} s\n", flush=True)
