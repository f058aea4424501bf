"""Ranking, beeswarm and waterfall plots of SHAP values."""

from pathlib import Path

import numpy as np
import pandas

from qcflow.ml.explanation.attribution import Attribution
from qcflow.ml.utils.figures import create_figure_panels

_POSITIVE_COLOUR = "#d62759"
_NEGATIVE_COLOUR = "#1f77d4"
_MAX_LABEL_LENGTH = 60


def plot_ranking(table: pandas.DataFrame, path: Path) -> None:
    with create_figure_panels(path, [table["target"].iloc[0]], 9, _get_figure_height(len(table))) as [axes]:
        axes.barh(
            range(len(table)),
            table["mean_abs_shap"],
            color=_NEGATIVE_COLOUR,
            tick_label=_format_labels(table),
        )
        axes.invert_yaxis()
        axes.set_xlabel("mean |SHAP value|")


def plot_beeswarm(table: pandas.DataFrame, attribution: Attribution, path: Path) -> None:
    import shap

    columns = [attribution.feature_names.index(name) for name in table["feature"]]
    values = attribution.feature_values[:, columns]
    explanation = shap.Explanation(
        attribution.shap_values[:, columns], data=values, feature_names=_format_labels(table)
    )
    with create_figure_panels(path, [table["target"].iloc[0]], 11, _get_figure_height(len(table))) as [axes]:
        shap.plots.beeswarm(explanation, len(columns), ax=axes, show=False, plot_size=None)
        axes.tick_params(axis="y", labelsize=10)
        axes.set_xlabel("SHAP value (contribution to the prediction)")


def plot_waterfall(table: pandas.DataFrame, molecule: str, top_count: int, path: Path) -> None:
    """Plot the cumulative SHAP values, from the base value (first row of `table`) to the prediction."""
    base_value = table["shap"].iloc[0]
    top_terms = table.iloc[1 : top_count + 1]
    other_terms = table["shap"].iloc[top_count + 1 :]
    value_labels = ["" if np.isnan(value) else f" = {value:.3g}" for value in top_terms["value"]]
    labels = [
        *map(str.__add__, _format_labels(top_terms), value_labels),
        f"{len(other_terms)} other features",
    ]
    contributions = np.append(top_terms["shap"], other_terms.sum())
    title = (
        f"{molecule[:_MAX_LABEL_LENGTH]}\n{table['target'].iloc[0]} = {base_value + contributions.sum():.4g}"
    )
    with create_figure_panels(path, [title], 11, _get_figure_height(len(contributions))) as [axes]:
        axes.use_sticky_edges = False
        colours = [
            _POSITIVE_COLOUR if contribution > 0 else _NEGATIVE_COLOUR for contribution in contributions
        ]
        bars = axes.barh(
            range(len(contributions)),
            contributions,
            left=base_value + contributions.cumsum() - contributions,
            color=colours,
            tick_label=labels,
        )
        axes.bar_label(
            bars, [f"{contribution:+.2g}" for contribution in contributions], padding=3, fontsize=8
        )
        axes.axvline(base_value, color="grey", linestyle=":", label=f"base value {base_value:.4g}")
        axes.axvline(base_value + contributions.sum(), color="black", linewidth=0.8, label="prediction")
        axes.margins(x=0.15, y=0.02)
        axes.invert_yaxis()
        axes.legend(fontsize=8)


def _format_labels(table: pandas.DataFrame) -> list[str]:
    return [label.strip()[:_MAX_LABEL_LENGTH] for label in table["feature"] + "  " + table["substructure"]]


def _get_figure_height(row_count: int) -> float:
    return 1.5 + 0.3 * row_count
