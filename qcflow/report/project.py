"""The template context of a project's report. Statuses count rows; all else counts distinct molecules."""

from collections import Counter
from typing import Any

import numpy as np
import pandas

from qcflow.properties.columns import is_unreliable
from qcflow.report import charts
from qcflow.report.listing import build_listing, select_family_column
from qcflow.report.methods import build_methods_paragraph, format_level_of_theory
from qcflow.report.record_statistics import RecordStatistics, collect_record_statistics
from qcflow.store.columns import ColumnSchema
from qcflow.store.results import STATUSES, ProjectResults

_QUANTITY_LABELS = {
    "lambda_h_ev": "λh (eV)",
    "lambda_e_ev": "λe (eV)",
    "homo_ev": "HOMO (eV)",
    "lumo_ev": "LUMO (eV)",
    "gap_ev": "gap (eV)",
    "dipole_debye": "dipole (D)",
    "s1_ev": "S1 (eV)",
    "sum_f": "Σf",
}
_LAMBDA_COLUMNS = ["lambda_h_ev", "lambda_e_ev"]
_MAX_FAMILIES = 20
_MAX_SPECTRA = 6
BROADENING_EV = 0.15  # a Gaussian's standard deviation


def build_project_context(results: ProjectResults, family: str | None) -> dict[str, Any]:
    recipe = results.table.combined_recipe
    rows = results.table.rows
    input_column_names = ColumnSchema(results.table).input_column_names
    family_column = select_family_column(family, input_column_names)
    statistics = collect_record_statistics(results)
    table = results.to_dataframe()
    quantity_labels = {
        name: label for name, label in _QUANTITY_LABELS.items() if name in table and table[name].count()
    }
    leading_columns = [
        "id",
        "smiles",
        *([input_column_names[family_column]] if family_column else []),
        "status",
    ]
    displayed_table = table[
        list(
            dict.fromkeys(
                [*leading_columns, *quantity_labels, "flags", "error", *input_column_names.values()]
            )
        )
    ]
    molecules = table[table["canonical_smiles"] != ""].drop_duplicates("canonical_smiles")
    families = pandas.Series([row.extra.get(family_column, "") if family_column else "" for row in rows])[
        molecules.index
    ]
    colours = charts.assign_family_colours(families)
    colour_indices = families.map(lambda name: colours.get(name, charts.GREY_INDEX if colours else 0))
    spectra = _parse_stick_spectra(table) if "s1_ev" in quantity_labels else None
    status_counts = Counter(table["status"])
    return {
        "title": results.project.path.resolve().name,
        "level": format_level_of_theory(recipe.method),
        "recipe": recipe,
        "row_count": len(table),
        "molecule_count": len(molecules),
        "statuses": {status: status_counts[status] for status in STATUSES if status_counts[status]},
        "histograms": [
            (charts.build_histogram(list(molecules[name].dropna()), label), molecules[name].describe())
            for name, label in quantity_labels.items()
        ],
        "lambda_chart": _build_lambda_chart(molecules, colour_indices),
        "colours": colours,
        "grey_index": charts.GREY_INDEX,
        "family_column": input_column_names.get(family_column or ""),
        "families": _compute_family_medians(molecules, families),
        "flags": Counter(
            flag for flags in molecules["flags"] for flag in flags.split(";") if flag
        ).most_common(),
        "has_unreliable_lambda": _has_unreliable_lambda,
        "spectra": _summarise_brightest_spectra(molecules, spectra) if spectra else None,
        "broadening_ev": BROADENING_EV,
        "failures": _summarise_failures(statistics, molecules),
        "statistics": statistics,
        "cost": _summarise_cost(statistics, molecules, colour_indices, results),
        "methods": build_methods_paragraph(recipe, statistics),
        "listing": build_listing(
            displayed_table, quantity_labels, list(table["canonical_smiles"]), spectra=spectra
        ),
    }


def _has_unreliable_lambda(flags: str) -> bool:
    return any(is_unreliable(flags, column) for column in _LAMBDA_COLUMNS)


def _build_lambda_chart(molecules: pandas.DataFrame, colour_indices: pandas.Series) -> charts.Chart | None:
    lambda_rows = molecules.assign(colour=colour_indices)[[*_LAMBDA_COLUMNS, "colour", "flags"]].dropna()
    points = [
        charts.ChartPoint(lambda_e_ev, lambda_h_ev, row_index, colour_index, _has_unreliable_lambda(flags))
        for row_index, lambda_h_ev, lambda_e_ev, colour_index, flags in lambda_rows.itertuples()
    ]
    return charts.build_scatter_chart(points, "λe (eV)", "λh (eV)", has_diagonal=True) if points else None


def _compute_family_medians(molecules: pandas.DataFrame, families: pandas.Series) -> list[tuple[Any, ...]]:
    groups = molecules[[*_LAMBDA_COLUMNS, "gap_ev"]].groupby(families)
    medians = groups.median().assign(molecules=groups.size()).drop(index="", errors="ignore")
    return list(medians.nlargest(_MAX_FAMILIES, "molecules").itertuples())


def _parse_stick_spectra(table: pandas.DataFrame) -> list[list[list[float]]]:
    """Return each row's excitation energies in eV and oscillator strengths."""
    cells = table[["excitations_ev", "oscillator_strengths"]].itertuples(index=False)
    return [[[float(number) for number in cell.split()] for cell in pair] for pair in cells]


def _summarise_brightest_spectra(
    molecules: pandas.DataFrame, stick_spectra: list[list[list[float]]]
) -> dict[str, Any]:
    total_strengths = molecules["sum_f"].dropna()
    row_indices = sorted(
        total_strengths.index,
        key=lambda row_index: (-total_strengths[row_index], -sum(stick_spectra[row_index][1])),
    )[:_MAX_SPECTRA]
    lines = []
    for row_index in row_indices:
        energies, strengths = map(np.array, stick_spectra[row_index])
        grid = np.linspace(energies.min() - 4 * BROADENING_EV, energies.max() + 4 * BROADENING_EV, 200)
        lines.append((grid, np.exp(-0.5 * ((grid[:, None] - energies) / BROADENING_EV) ** 2) @ strengths))
    chart = charts.build_line_chart(lines, "excitation energy (eV)", "oscillator strength")
    return {"chart": chart, "ids": list(molecules["id"][row_indices]), "count": len(total_strengths)}


def _summarise_failures(statistics: RecordStatistics, molecules: pandas.DataFrame) -> list[dict[str, Any]]:
    ids = dict(zip(molecules["canonical_smiles"], molecules["id"], strict=True))
    return [
        {"cause": cause, "part": part, "count": len(cases), "id": ids[cases[0][0]], "message": cases[0][1]}
        for (cause, part), cases in sorted(statistics.failures.items(), key=lambda item: -len(item[1]))
    ]


def _summarise_cost(
    statistics: RecordStatistics,
    molecules: pandas.DataFrame,
    colour_indices: pandas.Series,
    results: ProjectResults,
) -> dict[str, Any] | None:
    """Summarise the cost of molecules with the status "done"; the others' times are incomplete."""
    seconds = (
        molecules["canonical_smiles"][molecules["status"] == "done"].map(statistics.core_seconds).dropna()
    )
    if seconds.empty:
        return None
    rows = results.table.rows
    points = [
        charts.ChartPoint(rows[row_index].atoms, core_seconds / 60, row_index, colour_indices[row_index])
        for row_index, core_seconds in seconds.items()
    ]
    chart = charts.build_scatter_chart(points, "atoms, with hydrogens", "core-minutes")
    return {"chart": chart, "median": seconds.median(), "maximum": seconds.max()}
