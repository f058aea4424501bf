"""Active learning against random selection, simulated with known labels instead of DFT.

DATA contains ocelot.csv: the OCELOT chromophores of Bhat et al., Chem. Sci. 2023, doi:10.1039/d2sc04676h.
Each round fits the default model, without its intervals, and selects as `qcflow suggest` does.
Core-hours are the estimates of `qcflow check`.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas

import qcflow
from qcflow import ml
from qcflow.ml.active_learning.acquisition import BatchSelector
from qcflow.ml.active_learning.posterior import GpPrior
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.models.ensemble import TreeGpEnsemble

TARGETS = ["lambda_h_ev", "lambda_e_ev"]
TEST_MOLECULE_COUNT = 3000
LABEL_COUNTS = (50, 100, 200, 350, 500, 750, 1000, 1500)
# The target MAEs are those of random selection at these label counts.
REFERENCE_LABEL_COUNTS = (500, 1000)
LOW_GOAL_BATCH_SIZE = 100
LOW_QUANTILE = 0.01


@dataclass(frozen=True)
class LabelledPool:
    features: FeatureTable
    y: np.ndarray
    core_hours: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "LabelledPool":
        return LabelledPool(self.features[rows], self.y[rows], self.core_hours[rows])

    def shuffle_rows(self, seed: int) -> "LabelledPool":
        """Permute the rows. Random selection then takes a prefix, and all strategies share the first rows."""
        return self[np.random.default_rng(seed).permutation(len(self.y))]

    def fit_model(self, labelled_indices: np.ndarray, seed: int) -> TreeGpEnsemble:
        model = ModelConfig(seed=seed).fit_model(
            self.features[labelled_indices], self.y[labelled_indices, None]
        )
        assert isinstance(model, TreeGpEnsemble)
        return model

    def create_selector(self, labelled_indices: np.ndarray) -> tuple[np.ndarray, BatchSelector]:
        unlabelled_indices = np.setdiff1d(np.arange(len(self.y)), labelled_indices)
        return unlabelled_indices, BatchSelector(lambda rows: self.features[unlabelled_indices[rows]])


def load_pools(path: Path) -> dict[str, LabelledPool]:
    """Return, by target, the molecules that `run` accepts, each with the label of its first row."""
    data, features = ml.load_data(path, TARGETS).featurize_rows(ModelConfig().required_blocks, quiet=False)
    core_hours = qcflow.check(list(data.smiles))["core_hours"].to_numpy()
    rows = np.flatnonzero(np.isfinite(core_hours))
    return {
        name: LabelledPool(features, y, core_hours)[rows] for name, y in zip(TARGETS, data.y.T, strict=True)
    }


def compute_learning_curve(pool: LabelledPool, strategy: str, seed: int) -> list[dict]:
    pool = pool.shuffle_rows(seed)
    test_pool = pool[-TEST_MOLECULE_COUNT:]
    pool = pool[:-TEST_MOLECULE_COUNT]
    labelled_indices = np.arange(LABEL_COUNTS[0])
    curve = []
    for batch_size in (*np.diff(LABEL_COUNTS), 0):
        model = pool.fit_model(labelled_indices, seed)
        mae = np.abs(model.predict_with_disagreement(test_pool.features)[0][:, 0] - test_pool.y).mean()
        core_hours = pool.core_hours[labelled_indices].sum()
        curve.append(
            {
                "strategy": strategy,
                "seed": seed,
                "labels": len(labelled_indices),
                "core_hours": core_hours,
                "mae": mae,
            }
        )
        unlabelled_indices, selector = pool.create_selector(labelled_indices)
        if strategy == "random":
            batch_indices = np.arange(batch_size)
        else:
            costs = (
                pool.core_hours[unlabelled_indices]
                if strategy == "learn"
                else np.ones(len(unlabelled_indices))
            )
            batch_indices = selector.select_most_informative(
                [GpPrior.from_ensemble(model, 0)], costs, batch_size, seed + len(labelled_indices)
            )
        labelled_indices = np.concatenate([labelled_indices, unlabelled_indices[batch_indices]])
    return curve


def interpolate_cost(curve: pandas.DataFrame, mae: float, column: str) -> float:
    """Interpolate `column` where `curve` first reaches `mae`; return NaN if it never does."""
    maes = curve["mae"].to_numpy()
    costs = curve[column].to_numpy()
    if maes.min() > mae:
        return np.nan
    first_index = int(np.argmax(maes <= mae))
    bracket_indices = [first_index, max(first_index - 1, 0)]
    return float(np.interp(mae, maes[bracket_indices], costs[bracket_indices]))


def evaluate_learn_goal(pool: LabelledPool, seeds: Sequence[int]) -> None:
    strategies = ("random", "learn", "learn --ignore-cost")
    curves = pandas.DataFrame(
        point
        for strategy in strategies
        for seed in seeds
        for point in compute_learning_curve(pool, strategy, seed)
    )
    groups = curves.groupby(["strategy", "labels"], sort=False)
    means = groups[["core_hours", "mae"]].mean().assign(mae_sd=groups["mae"].std())
    print_table(means.reset_index())
    rows = []
    for reference_count in REFERENCE_LABEL_COUNTS:
        mae = means.loc[("random", reference_count), "mae"]
        for strategy in strategies:
            mean_curve = means.loc[strategy].reset_index()
            seed_curves = curves[curves["strategy"] == strategy].groupby("seed")
            label_counts = [interpolate_cost(curve, mae, "labels") for _, curve in seed_curves]
            rows.append(
                {"mae": mae, "strategy": strategy}
                | {column: interpolate_cost(mean_curve, mae, column) for column in ("labels", "core_hours")}
                | {"labels_by_seed": " ".join(f"{count:.0f}" for count in label_counts)}
            )
    print_table(pandas.DataFrame(rows))


def simulate_low_goal(pool: LabelledPool, strategy: str, seed: int) -> dict:
    """Return the labels and core-hours needed to select half of the molecules below `LOW_QUANTILE`."""
    pool = pool.shuffle_rows(seed)
    is_low = pool.y <= np.quantile(pool.y, LOW_QUANTILE)
    required_count = int(np.ceil(is_low.sum() / 2))
    labelled_indices = np.arange(len(is_low) if strategy == "random" else LOW_GOAL_BATCH_SIZE)
    while is_low[labelled_indices].sum() < required_count:
        model = pool.fit_model(labelled_indices, seed)
        unlabelled_indices, selector = pool.create_selector(labelled_indices)
        predictions = model.predict_with_disagreement(pool.features[unlabelled_indices])[0][:, 0]
        batch_indices = selector.select_lowest(
            GpPrior.from_ensemble(model, 0), predictions, LOW_GOAL_BATCH_SIZE
        )
        labelled_indices = np.concatenate([labelled_indices, unlabelled_indices[batch_indices]])
    used_indices = labelled_indices[: np.searchsorted(is_low[labelled_indices].cumsum(), required_count) + 1]
    return {
        "strategy": strategy,
        "labels": len(used_indices),
        "core_hours": pool.core_hours[used_indices].sum(),
    }


def evaluate_low_goal(pool: LabelledPool, seeds: Sequence[int]) -> None:
    threshold_ev = np.quantile(pool.y, LOW_QUANTILE)
    print(f"{np.sum(pool.y <= threshold_ev)} molecules lie at or below {threshold_ev:.3f} eV.")
    runs = pandas.DataFrame(
        simulate_low_goal(pool, strategy, seed) for strategy in ("random", "low") for seed in seeds
    )
    groups = runs.groupby("strategy", sort=False)
    means = groups.mean()
    labels_by_seed = groups["labels"].agg(lambda labels: " ".join(map(str, labels)))
    print_table(
        means.assign(
            fraction_of_random=means["labels"] / means["labels"]["random"], by_seed=labels_by_seed
        ).reset_index()
    )


def print_table(table: pandas.DataFrame) -> None:
    print(table.round(4).to_string(index=False), end="\n\n", flush=True)


if __name__ == "__main__":
    experiments = {"low": evaluate_low_goal, "learn": evaluate_learn_goal}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "--only", choices=experiments, action="append", help="run only this experiment; may be repeated"
    )
    parser.add_argument("--target", choices=TARGETS, action="append", help="may be repeated; default: both")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    pools = load_pools(arguments.data / "ocelot.csv")
    for name in arguments.only or experiments:
        for target in arguments.target or TARGETS:
            print(f"## {name}: {target}, {len(pools[target].y):,} molecules")
            start_time = time.process_time()
            experiments[name](pools[target], range(arguments.seeds))
            print(f"{time.process_time() - start_time:.0f} s of CPU\n", flush=True)
