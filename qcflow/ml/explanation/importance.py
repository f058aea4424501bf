"""SHAP feature importance, over the training set or for one molecule."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.splits import sample_rows_by_key
from qcflow.ml.explanation.attribution import (
    KERNEL_TERM,
    Attribution,
    compute_attributions,
    require_named_features,
)
from qcflow.ml.explanation.substructures import (
    FINGERPRINT_PREFIXES,
    Substructure,
    draw_substructures,
    find_common_substructure,
)
from qcflow.ml.features.compute import compute_features, try_canonicalize_smiles
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.training.domain import OUT_OF_DOMAIN
from qcflow.ml.training.model import Model, load_model
from qcflow.ml.utils.outputs import check_output_directory, write_table, write_text
from qcflow.ml.utils.overwriting import remove_output

_MARKER_FILE_NAME = "explanation.json"
_MAX_DRAWING_COUNT = 12
BASE_TERM = "base value"


def explain(
    model: Model | str | Path,
    output: str | Path | None = None,
    *,
    molecule: str | None = None,
    samples: int = 200,
    top: int = 20,
    executor: Executor | None = None,
    quiet: bool = True,
) -> pandas.DataFrame:
    """Rank a model's features by mean |SHAP value|, or decompose its prediction for one molecule.

    Parameters
    ----------
    model : Model, str or Path
        A trained model or its directory. Graph networks are not supported.
    output : str or Path, optional
        The directory for the plots and the table (`ranking.csv`, or `molecule.csv` with `molecule`).
        It must be new, empty or an earlier output of `explain`. By default no output is written.
    molecule : str, optional
        The SMILES whose prediction to decompose. By default the features are ranked.
    samples : int, default 200
        The maximum number of training molecules to sample. The ranking averages over them, and their
        median is the background for models without exact TreeSHAP.
    top : int, default 20
        The number of features in each plot.
    executor : concurrent.futures.Executor, optional
        Computes the uncached features of the sample in parallel.
    quiet : bool, default True
        Whether to hide the progress display.

    Returns
    -------
    pandas.DataFrame
        One row per target and feature, in descending order of magnitude within each target. SHAP values
        are in the target's units. A ranking has the columns `target`, `feature`, `mean_abs_shap`,
        `direction` (the correlation of the feature with its SHAP value) and `substructure`. With
        `molecule`, the columns are `target`, `feature`, `value`, `shap`, `substructure` and
        `out_of_domain`; each target starts with its base value, and its `shap` sums to the prediction.

    Raises
    ------
    InputError
        If `model` is a graph network, `samples` or `top` is below 1, `molecule` cannot be featurized, or
        `output` contains unrelated files.
    """
    model = load_model(model)
    output_directory = None if output is None else Path(output)
    fitted_model = require_named_features(model.calibrated_model.fitted_model)
    if min(samples, top) < 1:
        raise InputError(f"samples and top must be at least 1, not {samples} and {top}")
    if output_directory:
        check_output_directory(output_directory, _MARKER_FILE_NAME, "targets")
    training_smiles = np.array(model.calibrated_model.smiles, object)
    background_features = features = compute_features(
        list(training_smiles[sample_rows_by_key(training_smiles, samples, 0)]),
        model.blocks,
        executor=executor,
        quiet=quiet,
    )
    if molecule is not None:
        features = _featurize_molecule(molecule, model.blocks)
    if output_directory:
        write_text(
            json.dumps({"model": str(model.model_directory), "targets": model.targets}),
            output_directory / _MARKER_FILE_NAME,
        )

    tables = []
    for target_index, attribution in enumerate(
        compute_attributions(fitted_model, features, background_features, quiet)
    ):
        table = _tabulate_shap_terms(attribution) if molecule else _rank_features(attribution)
        substructures = _find_substructures(table["feature"], attribution, features.smiles, top)
        table["substructure"] = [
            substructures[name].pattern if name in substructures else "" for name in table["feature"]
        ]
        table.insert(0, "target", model.targets[target_index])
        tables.append(table)
        if output_directory:
            stem = _make_file_stem(model.targets, target_index) + ("_molecule" if molecule else "")
            _save_plots(
                table,
                attribution,
                substructures,
                features.smiles[0] if molecule else None,
                output_directory / stem,
                top,
            )
    explanation = pandas.concat(tables, ignore_index=True)
    if molecule:
        [violations] = model.calibrated_model.predict_intervals(features).violations
        violations_by_target = dict(zip(model.targets, map("; ".join, violations), strict=True))
        explanation[OUT_OF_DOMAIN] = explanation["target"].map(violations_by_target)
    if output_directory:
        write_table(explanation, output_directory / ("molecule.csv" if molecule else "ranking.csv"))
    return explanation


def _featurize_molecule(smiles: str, blocks: Iterable[str]) -> FeatureTable:
    canonical_smiles, error_message = try_canonicalize_smiles(smiles)
    if error_message:
        raise InputError(f"{smiles}: {error_message}")
    features = compute_features([canonical_smiles], blocks)
    if features.errors[0]:
        raise InputError(f"{smiles}: {features.errors[0]}")
    return features


def _rank_features(attribution: Attribution) -> pandas.DataFrame:
    shap_values = pandas.DataFrame(attribution.shap_values)
    feature_values = pandas.DataFrame(attribution.feature_values, dtype=float)
    with np.errstate(divide="ignore", invalid="ignore"):
        # Positive where a higher value of the feature raises the prediction.
        direction = shap_values.corrwith(feature_values) if len(shap_values) > 2 else np.nan
    table = pandas.DataFrame(
        {
            "feature": attribution.feature_names,
            "mean_abs_shap": shap_values.abs().mean(),
            "direction": direction,
        }
    )
    # For a training molecule, the kernel term mostly reproduces that molecule's label.
    return table[table["feature"] != KERNEL_TERM].sort_values("mean_abs_shap", ascending=False, kind="stable")


def _tabulate_shap_terms(attribution: Attribution) -> pandas.DataFrame:
    table = pandas.DataFrame(
        {
            "feature": attribution.feature_names,
            "value": attribution.feature_values[0].astype(float),
            "shap": attribution.shap_values[0],
        }
    )
    table = table[table["shap"] != 0].sort_values("shap", key=abs, ascending=False, kind="stable")
    return pandas.concat(
        [pandas.DataFrame({"feature": [BASE_TERM], "value": np.nan, "shap": attribution.base_value}), table]
    )


def _find_substructures(
    ranked_features: pandas.Series, attribution: Attribution, smiles: np.ndarray, top_count: int
) -> dict[str, Substructure]:
    """Find the substructures of the top-ranked bits that are set, with nonzero SHAP, in any of `smiles`."""
    substructures: dict[str, Substructure] = {}
    for name in ranked_features[ranked_features.str.startswith(FINGERPRINT_PREFIXES)]:
        column = attribution.feature_names.index(name)
        example_smiles = smiles[
            (attribution.feature_values[:, column] > 0) & (attribution.shap_values[:, column] != 0)
        ]
        if substructure := find_common_substructure(name, list(example_smiles)):
            substructures[name] = substructure
        if len(substructures) >= max(top_count, _MAX_DRAWING_COUNT):
            break
    return substructures


def _make_file_stem(targets: list[str], target_index: int) -> str:
    stems = [re.sub(r"[^\w-]+", "_", target) for target in targets]
    return (
        stems[target_index]
        if stems.count(stems[target_index]) == 1
        else f"{stems[target_index]}_{target_index + 1}"
    )


def _save_plots(
    table: pandas.DataFrame,
    attribution: Attribution,
    substructures: dict[str, Substructure],
    molecule: str | None,
    stem: Path,
    top_count: int,
) -> None:
    from qcflow.ml.explanation import plots  # defers matplotlib

    if molecule:
        plots.plot_waterfall(table, molecule, top_count, Path(f"{stem}.png"))
    else:
        plots.plot_ranking(table.head(top_count), Path(f"{stem}_ranking.png"))
        plots.plot_beeswarm(table.head(top_count), attribution, Path(f"{stem}_beeswarm.png"))
    path = Path(f"{stem}_substructures.png")
    if names := list(substructures)[:_MAX_DRAWING_COUNT]:
        columns = [attribution.feature_names.index(name) for name in names]
        effects = [
            attribution.shap_values[attribution.feature_values[:, column] > 0, column].mean()
            for column in columns
        ]
        legends = [f"{name}: {effect:+.2g} when present" for name, effect in zip(names, effects, strict=True)]
        draw_substructures([substructures[name] for name in names], legends, path)
    else:
        remove_output(path)
