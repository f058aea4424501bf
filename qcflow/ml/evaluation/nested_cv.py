"""Nested cross-validation of candidate models, with the tuning inside every outer fold."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas

from qcflow.ml.data.families import assign_random_families
from qcflow.ml.evaluation import group_metrics
from qcflow.ml.evaluation.candidates import CandidateModel, FoldResult, ModelComparison
from qcflow.ml.evaluation.fit_cache import FitCache, compute_cache_key
from qcflow.ml.model_selection.schemes import OuterFold, Scheme, ValidationPlan
from qcflow.ml.utils.outputs import write_text
from qcflow.ml.utils.parallel import map_ordered
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

EXTRAPOLATION_MARKER_FILE_NAME = "extrapolation.json"


@dataclass(frozen=True)
class Extrapolation:
    """The tables of `extrapolate`. With an output directory, each is also written to NAME.csv.

    Errors are in the unit of the target.

    Attributes
    ----------
    scores
        MAE, RMSE, R², Pearson's r and `gain` (the linear baseline's RMSE minus the model's) for each target,
        scheme, model and feature set. Columns ending in `_low` and `_high` are 95% bootstrap intervals.
    families
        MAE, RMSE and bias of each family.
    thresholds
        Accuracy, precision, recall and F1 for exceeding each quartile of the labels.
    hyperparameters
        The hyperparameters that each outer fold selected.
    predictions
        The `measured` and `predicted` value of each scored row.
    regrouping_curve
        The columns of `scores` for each `grouping`; None without `curve`.
    """

    scores: pandas.DataFrame
    families: pandas.DataFrame
    thresholds: pandas.DataFrame
    hyperparameters: pandas.DataFrame
    predictions: pandas.DataFrame
    regrouping_curve: pandas.DataFrame | None = None


@dataclass(frozen=True)
class NestedCrossValidator:
    comparison: ModelComparison
    seed: int = 0
    output_directory: Path | None = None
    executor: Executor | None = None
    quiet: bool = True

    def build_validation_plan(self, scheme: Scheme) -> ValidationPlan:
        families, replicate_keys = (
            self.comparison.rows[name].to_numpy(object) for name in ("family", "unit")
        )
        return ValidationPlan(scheme, families, replicate_keys, self.seed)

    def evaluate_schemes(self, schemes: Sequence[Scheme]) -> Extrapolation:
        print_message = ProgressDisplay(self.quiet).print_message
        families = self.comparison.rows["family"]
        print_message(self.comparison.summary)
        if family_count := len(set(families) - {""}):
            family_description = "1 family" if family_count == 1 else f"{family_count:,} families"
            unassigned_count = int((families == "").sum())
            print_message(
                f"{format_count(len(families) - unassigned_count, 'row')} in {family_description}; "
                f"{unassigned_count:,} in none."
            )
        else:
            print_message("No row is in a family, so the scores measure interpolation, not extrapolation.")
        tables_by_kind = zip(
            *(self._score_scheme(self.build_validation_plan(scheme)) for scheme in schemes), strict=True
        )
        scores, predictions, hyperparameters = (
            pandas.concat(tables, ignore_index=True) for tables in tables_by_kind
        )
        family_scores = group_metrics.compute_family_scores(predictions)
        return Extrapolation(
            scores,
            family_scores,
            group_metrics.compute_quartile_scores(predictions),
            hyperparameters,
            predictions,
        )

    def build_regrouped_plans(self, scheme: Scheme, group_counts: Sequence[int]) -> list[ValidationPlan]:
        """Return a plan for each of `group_counts`, with the families replaced by that many random groups.

        Rows without a family stay unassigned, so that every plan scores the same rows.
        """
        family_plan = self.build_validation_plan(scheme)
        has_family = family_plan.families != ""
        min_group_count = len(set(family_plan.families[has_family]))
        max_group_count = len(set(family_plan.replicate_keys[has_family]))
        if not self.comparison.candidates[0].allows_unlimited_folds:
            min_group_count = min(min_group_count, scheme.folds)
            max_group_count = min(max_group_count, scheme.folds)
        geometric_mean_count = round((min_group_count * max_group_count) ** 0.5)
        default_group_counts = (max(min_group_count, 2), geometric_mean_count, max_group_count)
        plans = []
        for group_count in sorted(set(group_counts or default_group_counts)):
            families = family_plan.families.copy()
            families[has_family] = assign_random_families(
                family_plan.replicate_keys[has_family], group_count, self.seed
            )
            plans.append(replace(family_plan, families=families))
        return plans

    def compute_regrouping_curve(
        self, scores: pandas.DataFrame, plans: Sequence[list[ValidationPlan]]
    ) -> pandas.DataFrame:
        score_tables = []
        for scheme_plans in plans:
            score_tables.append(
                scores[scores["scheme"] == scheme_plans[0].scheme.label].assign(grouping="families")
            )
            for validation in scheme_plans:
                group_count = len(set(validation.families) - {""})
                score_tables.append(
                    self._score_scheme(validation)[0].assign(grouping=f"{group_count} random")
                )
        table = pandas.concat(score_tables, ignore_index=True)
        return table[["grouping", *scores.columns]]

    def _score_scheme(
        self, validation: ValidationPlan
    ) -> tuple[pandas.DataFrame, pandas.DataFrame, pandas.DataFrame]:
        """Return the scores, the predictions, and the hyperparameters of each outer fold."""
        comparison = self.comparison
        scheme = validation.scheme
        tasks = [
            (candidate, outer_fold)
            for candidate in comparison.candidates
            for outer_fold in validation.make_outer_folds(
                None if candidate.allows_unlimited_folds else scheme.folds
            )
        ]
        if self.output_directory:
            write_text(
                json.dumps({"targets": comparison.targets, "seed": self.seed}),
                self.output_directory / EXTRAPOLATION_MARKER_FILE_NAME,
            )
        cache = FitCache(self.output_directory) if self.output_directory else None
        evaluate_fold = partial(_evaluate_fold, cache, comparison.y, validation)
        y_pred_by_candidate = {
            (candidate.model_name, candidate.feature_set): np.full(comparison.y.shape, np.nan)
            for candidate in comparison.candidates
        }
        hyperparameter_rows = []
        with ProgressDisplay(self.quiet).track_count(scheme.label, len(tasks)) as advance_progress:
            fold_results = map_ordered(evaluate_fold, tasks, self.executor)
            for (candidate, outer_fold), (y_pred, params) in zip(tasks, fold_results, strict=True):
                candidate_key = (candidate.model_name, candidate.feature_set)
                y_pred_by_candidate[candidate_key][outer_fold.test_indices] = y_pred
                test_families = (
                    sorted(set(validation.families[outer_fold.test_indices]))
                    if scheme.is_extrapolation
                    else []
                )
                row = (
                    scheme.label,
                    candidate.model_name,
                    candidate.feature_set,
                    "; ".join(test_families),
                    len(outer_fold.test_indices),
                )
                if params:
                    hyperparameter_rows.append((*row, json.dumps(params)))
                advance_progress(1)
        predictions = pandas.concat(
            pandas.DataFrame(
                {"target": target, "scheme": scheme.label, "model": model, "features": features}
                | {"id": comparison.rows["id"], "family": validation.families}
                | {"measured": comparison.y[:, target_index], "predicted": y_pred[:, target_index]}
            )[(validation.test_keys != "") & np.isfinite(comparison.y[:, target_index])]
            for target_index, target in enumerate(comparison.targets)
            for (model, features), y_pred in y_pred_by_candidate.items()
        )
        scores = group_metrics.compute_pooled_scores(
            predictions, [validation.replicate_keys, validation.test_keys], self.seed
        )
        columns = ["scheme", "model", "features", "left_out", "test_rows", "hyperparameters"]
        return scores, predictions, pandas.DataFrame(hyperparameter_rows, columns=columns)


def _evaluate_fold(
    cache: FitCache | None, y: np.ndarray, validation: ValidationPlan, task: tuple[CandidateModel, OuterFold]
) -> FoldResult:
    candidate, outer_fold = task
    if cache is None:
        return candidate.evaluator.predict_outer_fold(y, validation, outer_fold)
    key = compute_cache_key((task, y, validation))
    if cached_result := cache.load_result(key):
        y_pred, params = cached_result
        return np.array(y_pred), params
    y_pred, params = candidate.evaluator.predict_outer_fold(y, validation, outer_fold)
    cache.save_result(key, [y_pred.tolist(), params])
    return y_pred, params
