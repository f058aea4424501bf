"""Console output of the machine-learning commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qcflow.cli import output

if TYPE_CHECKING:
    import pandas

    from qcflow.ml import Extrapolation

MAX_PRINTED_ROWS = 10


def print_dataframe(table: pandas.DataFrame) -> None:
    """Print `table` without its empty columns, to four significant figures."""
    from qcflow.ml.utils.outputs import iter_row_cells

    table = table.loc[:, (table.notna() & (table != "")).any()]
    rows = (
        [f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in iter_row_cells(table)
    )
    output.print_table([list(table.columns), *rows])
    output.print_line()


def print_pooled_scores(scores: pandas.DataFrame) -> None:
    def format_intervals(metric: str) -> list[str]:
        bounds = scores[[f"{metric}_low", f"{metric}_high"]].to_numpy()
        return [f"{low:.3g} to {high:.3g}" if low < high else "" for low, high in bounds]

    formatted_scores = scores.assign(rmse_95=format_intervals("rmse"), gain_95=format_intervals("gain"))
    leading_columns = list(scores.loc[:, :"test_rows"].columns)
    print_dataframe(formatted_scores[[*leading_columns, "mae", "rmse", "rmse_95", "r", "gain", "gain_95"]])
    output.print_line(
        "gain is the linear baseline's RMSE minus the model's; _95 is a 95% bootstrap interval."
    )
    output.print_line()


def print_extrapolation(extrapolation: Extrapolation) -> None:
    print_pooled_scores(extrapolation.scores)
    if 1 < extrapolation.families["family"].nunique() <= MAX_PRINTED_ROWS:
        _print_pivot_table(
            extrapolation.families.replace({"family": {"": "(none)"}}), "family", "rmse", "RMSE by family:"
        )
    if extrapolation.scores["target"].nunique() == 1 == extrapolation.scores["scheme"].nunique():
        formatted_thresholds = extrapolation.thresholds.assign(
            threshold=extrapolation.thresholds["threshold"].map("{:.4g}".format)
        )
        _print_pivot_table(formatted_thresholds, "threshold", "f1", "F1 for being above each quartile:")
    if extrapolation.regrouping_curve is not None:
        _print_pivot_table(
            extrapolation.regrouping_curve, "grouping", "rmse", "RMSE of the same rows, regrouped:"
        )


def _print_pivot_table(table: pandas.DataFrame, pivot_column: str, value_column: str, title: str) -> None:
    index_columns = [column for column in ("target", "scheme") if table[column].nunique() > 1] + [
        "model",
        "features",
    ]
    output.print_line(title)
    print_dataframe(
        table.pivot_table(value_column, index_columns, pivot_column, sort=False)
        .rename(columns=" {}".format)
        .reset_index()
    )
