"""The template context of a model's report. All errors are those of held-out molecules."""

from pathlib import Path
from typing import Any

import pandas

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.data.protocols import UNSTATED_LEVEL
from qcflow.ml.data.sources import read_table_rows
from qcflow.ml.data.splits import compute_split_keys
from qcflow.ml.explanation.attribution import require_named_features
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.training.domain import OUT_OF_DOMAIN
from qcflow.ml.utils.metrics import compute_metrics
from qcflow.recipe import Recipe
from qcflow.report import charts
from qcflow.report.listing import build_listing, select_family_column

_MAX_FEATURES = 15
_OTHER_FAMILIES_LABEL = "all others"


def build_model_context(
    source: Path | ml.Model,
    family: str | None,
    data: str | Path | pandas.DataFrame | None,
    recipe: Recipe | str | Path | None,
) -> dict[str, Any]:
    model = ml.load_model(source)
    held_out = model.held_out
    family_column, families = _load_families(held_out, family, data, recipe)
    colours = charts.assign_family_colours(families)
    feature_ranking, shap_unavailable_reason = _rank_features(model)
    table = held_out[["id", "smiles"]].assign(**{family_column or "scaffold": families})
    target_sections = []
    for target in model.targets:
        parity_rows = (
            held_out[[target, f"{target}_pred"]].astype(float).set_axis(["label", "predicted"], axis=1)
        )
        table[[target, f"{target}_pred"]] = parity_rows
        table[f"{target}_error"] = parity_rows["predicted"] - parity_rows["label"]
        parity_rows = parity_rows.assign(
            colour=[colours.get(name, charts.GREY_INDEX) for name in families]
        ).dropna()
        points = [
            charts.ChartPoint(x, y, row_index, colour_index)
            for row_index, x, y, colour_index in parity_rows.itertuples()
        ]
        target_sections.append(
            {
                "name": target,
                "parity": charts.build_scatter_chart(points, target, "predicted", has_diagonal=True)
                if points
                else None,
                "families": _compute_family_errors(parity_rows, list(colours)),
                "features": [row for row in feature_ranking if row["target"] == target][:_MAX_FEATURES],
            }
        )
    table["similarity"] = held_out["similarity"].astype(float)
    if OUT_OF_DOMAIN in held_out:  # absent in a model of format 1
        table[OUT_OF_DOMAIN] = held_out[OUT_OF_DOMAIN]
    return {
        "title": model.model_directory.name if model.model_directory else "model",
        "model_config": model.calibrated_model.model_config,
        "about": model.about,
        # File names only, since a report may be shared.
        "sources": [Path(source_path).name for source_path in model.about["sources"]],
        "levels": [
            level for level in model.about["levels_of_theory"] if not level.startswith(UNSTATED_LEVEL)
        ],
        "scores": model.scores.to_dict("records"),
        "family_column": family_column,
        "targets": target_sections,
        "shap_unavailable_reason": shap_unavailable_reason,
        "listing": build_listing(
            table, {}, list(held_out["smiles"]), extra_structures=() if family_column else colours
        ),
    }


def _load_families(
    held_out: pandas.DataFrame,
    requested_column: str | None,
    data: str | Path | pandas.DataFrame | None,
    recipe: Recipe | str | Path | None,
) -> tuple[str | None, list[str]]:
    """Return the family column and its value for each held-out row; without `data`, None and scaffolds."""
    smiles = list(held_out["smiles"])
    if data is None:
        if recipe is not None:
            raise InputError(
                "for a model, --recipe selects a table of the project in --data; pass --data too"
            )
        if requested_column is not None:
            raise InputError(
                f"a model does not store the column '{requested_column}'; pass its training data with --data"
            )
        return None, list(compute_split_keys(smiles, "scaffold"))
    rows = list(read_table_rows(data, recipe, None, None))
    columns = dict.fromkeys(name for row in rows for name in row.extra)
    family_column = (
        select_family_column(requested_column or select_family_column(None, columns) or "family", columns)
        or ""
    )
    # Reversed, so that a molecule's first row takes precedence.
    family_by_smiles = {
        try_canonicalize_smiles(row.smiles)[0]: row.extra.get(family_column, "") for row in reversed(rows)
    }
    if family_by_smiles.keys().isdisjoint(smiles):
        raise InputError("--data contains none of this model's test molecules; pass its training data")
    return family_column, [family_by_smiles.get(molecule, "") for molecule in smiles]


def _compute_family_errors(parity_rows: pandas.DataFrame, family_names: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "colour": colour_index,
            "name": _OTHER_FAMILIES_LABEL
            if colour_index == charts.GREY_INDEX
            else family_names[colour_index],
            "is_named": colour_index != charts.GREY_INDEX,
            "bias": (family_rows["predicted"] - family_rows["label"]).mean(),
            **compute_metrics(family_rows["label"].to_numpy(), family_rows["predicted"].to_numpy()),
        }
        for colour_index, family_rows in parity_rows.groupby("colour")
    ]


def _rank_features(model: ml.Model) -> tuple[list[dict[str, Any]], str]:
    """Return the features with nonzero SHAP values, and the reason if the model type has none."""
    try:
        require_named_features(model.calibrated_model.fitted_model)
    except InputError as error:
        return [], str(error)
    feature_ranking = ml.explain(model, top=_MAX_FEATURES)
    return feature_ranking[feature_ranking["mean_abs_shap"] > 0].to_dict("records"), ""
