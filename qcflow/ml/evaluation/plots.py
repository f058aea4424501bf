"""Plots of the tables of an evaluation."""

from pathlib import Path

import numpy as np
import pandas
from matplotlib import colormaps
from matplotlib.axes import Axes

from qcflow.ml.training.trainer import MEAN_BASELINE
from qcflow.ml.utils.figures import create_figure_panels
from qcflow.ml.utils.overwriting import remove_output

_MAX_LEGEND_ENTRIES = 16
_X_COLUMN_BY_CURVE = {"learning_curve": "train_rows", "augmentation_curve": "added_rows"}


def plot_table(table_name: str, table: pandas.DataFrame, output_directory: Path) -> None:
    path = output_directory / f"{table_name}.png"
    if table_name == "diversity":
        _plot_diversity(table, path)
    elif table_name == "regrouping_curve":
        _plot_regrouping_curve(table, path)
    elif table_name == "grid":
        table = _drop_mean_baseline(table)
        _plot_grid(table, path)
        _plot_curves(
            table[table["feature_length"] > 0],
            "features_kept",
            ["model"],
            output_directory / "feature_length.png",
        )
    elif table_name in _X_COLUMN_BY_CURVE:
        _plot_curves(_drop_mean_baseline(table), _X_COLUMN_BY_CURVE[table_name], ["model", "features"], path)


def _drop_mean_baseline(table: pandas.DataFrame) -> pandas.DataFrame:
    return table[table["model"] != MEAN_BASELINE].astype({"mae": float})


def _plot_grid(table: pandas.DataFrame, path: Path) -> None:
    models = table["model"].unique()
    feature_sets = table["features"].unique()
    titles = [f"{target}: test MAE" for target in table["target"].unique()]
    with create_figure_panels(
        path, titles, 2.5 + 0.62 * max(len(models), 2), 1.6 + 0.32 * len(feature_sets)
    ) as panels:
        for axes, (_, target_rows) in zip(panels, table.groupby("target", sort=False), strict=True):
            errors = (
                target_rows.pivot(index="features", columns="model", values="mae")
                .loc[feature_sets, models]
                .to_numpy()
            )
            finite_errors = errors[np.isfinite(errors)]
            # Clip the colour scale, so that one outlying MAE does not compress the others.
            vmax = np.quantile(finite_errors, 0.9) if len(finite_errors) else 1.0
            image = axes.imshow(errors, cmap="viridis_r", aspect="auto", vmax=vmax)
            for (y, x), error in np.ndenumerate(errors):
                if np.isfinite(error):
                    colour = "white" if error > np.mean(image.get_clim()) else "black"
                    axes.text(x, y, f"{error:#.3g}", ha="center", va="center", fontsize=8, color=colour)
            axes.set_xticks(range(len(models)), models, rotation=40, ha="right")
            axes.set_yticks(range(len(feature_sets)), feature_sets)
            axes.set_ylabel("features")


def _plot_curves(table: pandas.DataFrame, x_column: str, series_columns: list[str], path: Path) -> None:
    if table.empty:
        remove_output(path)
        return
    with create_figure_panels(path, list(table["target"].unique()), 6.2) as panels:
        for axes, (_, target_rows) in zip(panels, table.groupby("target", sort=False), strict=True):
            series_groups = target_rows.groupby(series_columns, sort=False)
            axes.set_prop_cycle(
                color=colormaps["tab10" if series_groups.ngroups <= 10 else "tab20"](range(20))
            )
            for label, series in series_groups:
                style = "o" if x_column == "features_kept" else "o-"
                axes.plot(
                    *series.sort_values(x_column)[[x_column, "mae"]].T.to_numpy(),
                    style,
                    label=", ".join(label),
                    ms=4,
                )
            axes.set(xlabel=x_column.replace("_", " "), ylabel="test MAE")
            axes.grid(alpha=0.3)
        _add_legend(panels[-1])


def _plot_regrouping_curve(table: pandas.DataFrame, path: Path) -> None:
    with create_figure_panels(path, list(table["target"].unique()), 8.0) as panels:
        for axes, (_, target_rows) in zip(panels, table.groupby("target", sort=False), strict=True):
            for label, series in target_rows.groupby(["model", "features", "scheme"], sort=False):
                axes.plot(
                    series["grouping"], series["rmse"], "o-", label=", ".join(filter(None, label)), ms=4
                )
                axes.fill_between(series["grouping"], series["rmse_low"], series["rmse_high"], alpha=0.1)
            axes.set(xlabel="held-out groups", ylabel="RMSE, with its 95% interval")
            axes.grid(alpha=0.3)
        _add_legend(panels[-1])


def _plot_diversity(table: pandas.DataFrame, path: Path) -> None:
    with create_figure_panels(path, ["Diversity (MACCS keys)"], 7.0) as [axes]:
        for source, source_rows in table.groupby("source", sort=False):
            label = f"{Path(source).name}: {source_rows['mean_tversky'].mean():.2f}"
            axes.hist(source_rows["mean_tversky"], bins=50, range=(0, 1), alpha=0.6, label=label)
        axes.set(xlabel="mean Tversky similarity to the other molecules", ylabel="molecules")
        _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    if 0 < len(axes.get_legend_handles_labels()[0]) <= _MAX_LEGEND_ENTRIES:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
