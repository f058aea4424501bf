"""The columns of the singlet excitation spectrum."""

from qcflow.properties.column_types import Columns
from qcflow.recipe import Recipe
from qcflow.record import Record

RELATIVE_COST = 0.4


def build_spectrum_columns(record: Record | None, recipe: Recipe) -> Columns:
    spectrum = recipe.spectrum
    neutral = record.neutral if record else None
    columns: Columns = {
        "s1_ev": None,
        "sum_f": None,
        "excitations_ev": "",
        "oscillator_strengths": "",
        "lumo_weights": _format_numbers(neutral.lumo_weights if neutral else []),
    }
    if record and spectrum and (excitations := record.spectra.get(spectrum.key)):
        states = zip(excitations.energies_ev, excitations.oscillator_strengths, strict=True)
        strengths = (strength for energy_ev, strength in states if energy_ev < spectrum.cutoff_ev)
        columns["s1_ev"] = excitations.energies_ev[0]
        columns["sum_f"] = sum(strengths, 0.0)
        columns["excitations_ev"] = _format_numbers(excitations.energies_ev)
        columns["oscillator_strengths"] = _format_numbers(excitations.oscillator_strengths)
    return columns


def _format_numbers(values: list[float]) -> str:
    return " ".join(f"{value:.4f}" for value in values)
