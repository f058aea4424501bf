"""Scores of models on held-out families, by nested cross-validation."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from qcflow.errors import InputError
from qcflow.ml.data.dataset import Dataset
from qcflow.ml.evaluation.candidates import build_molecule_comparison
from qcflow.ml.evaluation.holdout import build_model_configs, expand_names, save_tables
from qcflow.ml.evaluation.nested_cv import EXTRAPOLATION_MARKER_FILE_NAME, Extrapolation, NestedCrossValidator
from qcflow.ml.model_selection.differential_evolution import DEFAULT_TRIAL_COUNT
from qcflow.ml.model_selection.optuna_search import Search
from qcflow.ml.model_selection.schemes import SCHEMES, Scheme
from qcflow.ml.pairs.devices import PAIR_FEATURE_SETS, Devices
from qcflow.ml.pairs.evaluator import build_device_comparison
from qcflow.ml.pairs.regressor import PAIR_MODEL_NAMES
from qcflow.ml.utils.outputs import check_output_directory


def extrapolate(
    data: Dataset | Devices,
    output: str | Path | None = None,
    *,
    models: str | Sequence[str] = (),
    features: str | Sequence[str] = (),
    schemes: Scheme | str | Sequence[Scheme | str] = (),
    trials: int | None = None,
    tuning_molecules: int = Search.molecules,
    curve: bool = False,
    groups: Sequence[int] = (),
    seed: int = 0,
    executor: Executor | None = None,
    quiet: bool = False,
) -> Extrapolation:
    """Score each model with each feature set under each scheme, with linear and mean baselines.

    Parameters
    ----------
    data
        The result of `load_data` or `load_devices`, which defines the families.
    output
        Directory for the tables and plots. Finished fits are cached there, so an interrupted call resumes.
    models
        Model names, or `all`. The default is `default` for molecules and `pair-ridge` for devices.
    features
        Feature set names, or `all`. The default is that of each model, or of the device table.
    schemes
        `Scheme` objects or names, or `all`. The default is LOGO if there are families, and otherwise
        LOO-interpolation.
    trials
        Trials per hyperparameter search. The default is 20 for molecules and 300 for devices.
    tuning_molecules
        Maximum number of molecules per search. Ignored for devices.
    curve
        Whether to score the rows that have a family again, reassigned to random groups.
    groups
        The numbers of random groups for `curve`. The default is up to three values, from the number of
        families to the number of distinct molecules or pairs; each is at most `Scheme.folds`, unless the
        first model is `pair-ridge` or `pair-knn`.
    seed
        Seed of the folds, searches, models and bootstrap.
    executor
        Executor for the features and the outer folds; None runs them in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    Extrapolation
        The result tables.

    Raises
    ------
    InputError
        If an argument is invalid, or there are too few families for a scheme.
    """
    output_directory = None if output is None else Path(output)
    if output_directory:
        check_output_directory(output_directory, EXTRAPOLATION_MARKER_FILE_NAME, "targets")
    if not isinstance(data, Dataset | Devices):
        raise InputError(f"data must be the result of load_data or load_devices, not {type(data).__name__}")
    requested_schemes = [schemes] if isinstance(schemes, Scheme | str) else list(schemes)
    expanded_schemes: list[Scheme | str | None] = [
        name for scheme in requested_schemes for name in (SCHEMES if scheme == "all" else [scheme])
    ]
    resolved_schemes = list(
        dict.fromkeys(Scheme.from_families(data.families, name) for name in expanded_schemes or [None])
    )
    if curve and not any(scheme.is_extrapolation for scheme in resolved_schemes):
        raise InputError("--curve regroups families, so it needs --families and an extrapolation scheme")
    if isinstance(data, Devices):
        feature_sets = list(map(data.resolve_feature_set, expand_names(features, PAIR_FEATURE_SETS))) or [
            data.resolve_feature_set(None)
        ]
        model_names = expand_names(models or PAIR_MODEL_NAMES[0], PAIR_MODEL_NAMES)
        comparison = build_device_comparison(
            data, model_names, feature_sets, {}, DEFAULT_TRIAL_COUNT if trials is None else trials
        )
    else:
        search = Search(Search.trials if trials is None else trials, tuning_molecules)
        model_configs = build_model_configs(models or "default", features, seed, quiet)
        comparison = build_molecule_comparison(data, model_configs, search, executor, quiet)
    validator = NestedCrossValidator(comparison, seed, output_directory, executor, quiet)
    regrouped_plans = [
        validator.build_regrouped_plans(scheme, groups)
        for scheme in resolved_schemes
        if curve and scheme.is_extrapolation
    ]
    report = validator.evaluate_schemes(resolved_schemes)
    if regrouped_plans:
        report = replace(
            report, regrouping_curve=validator.compute_regrouping_curve(report.scores, regrouped_plans)
        )
    if output_directory:
        save_tables(report, output_directory)
    return report
