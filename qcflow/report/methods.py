"""The methods paragraph. A sentence is included only if the recipe or the records support it."""

import math
from collections.abc import Iterable, Iterator

from qcflow.engines.functionals import normalise_functional_name
from qcflow.recipe import Method, Recipe
from qcflow.report.record_statistics import RecordStatistics
from qcflow.utils.text import format_count

_DISPERSION_SUFFIXES = {"d3bj": "-D3(BJ)", "d3zero": "-D3(0)", "d4": "-D4"}
# Keyed by `normalise_functional_name`.
_FUNCTIONAL_LABELS = {"b97d": "B97-D", "wb97xd": "ωB97X-D", "wb97xd3": "ωB97X-D3", "lcwhpbe": "LC-ωHPBE"}
# Keyed by the label from `format_level_of_theory`, where the label alone does not identify the method.
_FUNCTIONAL_NOTES = {
    "B97-D": "with its D2 dispersion term",
    "CF22D": "with its zero-damped D3 dispersion term",
    "ωB97X-D4": "the 2008 ωB97X functional, not ωB97X-V, with the D4 parameters fitted to it",
}
_PROGRAM_LABELS = {
    "qcflow": "qcflow",
    "pyscf": "PySCF",
    "dftd3": "simple-dftd3",
    "dftd4": "dftd4",
    "tblite": "tblite",
    "rdkit": "RDKit",
}
# Every record has the installed versions of these, but a plugin's engine need not call them.
_BUILT_IN_ENGINE_PROGRAMS = ("pyscf", "dftd3", "dftd4")
# The built-in engines, which all use density fitting and spherical basis functions.
_ENGINE_LABELS = {"tuned": "qcflow's tuned engine", "pyscf": "PySCF's own engine", "gpu4pyscf": "GPU4PySCF"}
_CURVATURE_CHECK_LABELS = {
    "lowest-mode": "a search for the lowest vibrational mode",
    "frequencies": "a full harmonic analysis",
}


def format_level_of_theory(method: Method) -> str:
    """Return the level of theory in the literature's notation, such as "B3LYP/3-21G*"."""
    functional = method.functional.upper().replace("B3LYPG", "B3LYP").replace("WB97", "ωB97")
    functional = _FUNCTIONAL_LABELS.get(normalise_functional_name(method.functional), functional)
    if method.dispersion != "none" and functional not in ("ωB97X-D3", "CF22D"):
        functional = functional.removesuffix("-D") + _DISPERSION_SUFFIXES[method.dispersion]
    basis = method.basis.upper().replace("DEF2", "def2").replace("AUG-", "aug-").replace("CC-P", "cc-p")
    return f"{functional}/{basis}"


def build_methods_paragraph(recipe: Recipe, statistics: RecordStatistics) -> str:
    """Return the paragraph, or '' if no molecule has an optimised geometry."""
    if not statistics.computed_counts["neutral"]:
        return ""
    describers = (
        _describe_level_of_theory,
        _describe_programs,
        _describe_geometries,
        _describe_curvature,
        _describe_reorganisation,
        _describe_spectra,
    )
    return " ".join(
        sentence for describe_topic in describers for sentence in describe_topic(recipe, statistics)
    )


def _describe_level_of_theory(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    functional_note = " (B3LYP with VWN-RPA correlation)" if recipe.method.functional == "b3lypg" else ""
    if note := _FUNCTIONAL_NOTES.get(format_level_of_theory(recipe.method).partition("/")[0]):
        functional_note = f" ({note})"
    molecules = format_count(statistics.computed_counts["neutral"], "molecule")
    basis_note = "" if _list_plugin_engines(statistics) else ", with spherical basis functions"
    yield (
        f"Density functional calculations on {molecules} were made in the gas phase "
        f"at the {format_level_of_theory(recipe.method)} level{functional_note}{basis_note}."
    )
    if statistics.ecp_elements:
        elements = _join_names(sorted(statistics.ecp_elements))
        yield f"The effective core potentials of the basis set were used for {elements}."


def _describe_programs(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    built_in_labels = [_ENGINE_LABELS[name] for name in sorted(statistics.engines) if name in _ENGINE_LABELS]
    programs = [
        f"{label} {' and '.join(sorted(statistics.versions[package]))}"
        for package, label in _PROGRAM_LABELS.items()
        if package in statistics.versions and (built_in_labels or package not in _BUILT_IN_ENGINE_PROGRAMS)
    ]
    if programs:
        fitting_note = f", with density fitting in {_join_names(built_in_labels)}" if built_in_labels else ""
        yield f"They used {_join_names(programs)}{fitting_note}."
    if plugin_engines := _list_plugin_engines(statistics):
        subject = "Some energies" if built_in_labels else "Energies"
        engines = _join_names(f"the plugin engine '{name}'" for name in plugin_engines)
        yield f"{subject} and gradients were computed by {engines}."


def _list_plugin_engines(statistics: RecordStatistics) -> list[str]:
    return sorted(statistics.engines - _ENGINE_LABELS.keys())


def _describe_geometries(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    if statistics.trimmed_count:
        molecules = format_count(statistics.trimmed_count, "molecule")
        yield f"Alkyl side chains were truncated to methyl in {molecules}."
    conformers = format_count(recipe.structure.conformers, "ETKDG conformer")
    yield f"One starting geometry per molecule was chosen with GFN2-xTB from up to {conformers}."
    # Rounded up, so that it is an upper bound.
    gradient_bound = math.ceil(statistics.max_gradient_eh_bohr * 1e5) / 1e5
    fallback_note = (
        f" ({statistics.geometric_optimizer_count:,} of them by geomeTRIC)"
        if statistics.geometric_optimizer_count
        else ""
    )
    yield (
        f"Geometries were optimised at the DFT level{fallback_note}, "
        f"and no component of a final gradient exceeds {gradient_bound:.5f} Eh/bohr."
    )


def _describe_curvature(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    if recipe.relaxation.curvature == "none":
        yield "The stationary points were not checked for imaginary modes."
        return
    if statistics.checked_geometry_count:
        checked_count = statistics.checked_geometry_count
        total_count = statistics.geometry_count
        quantifier = "All" if checked_count == total_count else f"{checked_count:,} out of {total_count:,}"
        check_label = _CURVATURE_CHECK_LABELS[recipe.relaxation.curvature]
        yield f"{quantifier} stationary points were checked by {check_label}."
    if statistics.followed_saddle_count:
        cases = f"{statistics.followed_saddle_count:,} of {statistics.geometry_count:,} cases"
        yield f"In {cases} the first was a saddle point, and its imaginary mode was followed downhill."
    if statistics.remaining_saddle_count:
        yield f"An imaginary mode remains in {format_count(statistics.remaining_saddle_count, 'case')}."


def _describe_reorganisation(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    carriers = [
        f"the {carrier} ({format_count(statistics.computed_counts[carrier], 'molecule')})"
        for carrier in recipe.carriers
        if statistics.computed_counts[carrier]
    ]
    if carriers:
        yield (
            f"The internal reorganisation energy of {' and of '.join(carriers)} was obtained by the "
            "four-point method, λ = [E±(Q0) − E±(Q±)] + [E0(Q±) − E0(Q0)], where Q0 is the optimised "
            "geometry of the neutral molecule and Q± that which the ion reaches from it."
        )
        yield (
            "Neutral molecules were treated as spin-restricted and ions as unrestricted doublets, "
            f"whose largest ⟨S²⟩ was {statistics.max_s_squared:.3f}."
        )
    yield "Orbital energies are the Kohn-Sham eigenvalues of the neutral molecule at its optimised geometry."


def _describe_spectra(recipe: Recipe, statistics: RecordStatistics) -> Iterator[str]:
    if (spectrum := recipe.spectrum) and (
        molecule_count := statistics.computed_counts[f"spectrum-{spectrum.key}"]
    ):
        theory = "TD-DFT in the Tamm-Dancoff approximation" if spectrum.tda else "full TD-DFT"
        yield (
            f"Vertical singlet excitations of {format_count(molecule_count, 'molecule')} were computed "
            f"at that geometry by {theory}, including every state below {spectrum.cutoff_ev:g} eV."
        )


def _join_names(names: Iterable[str]) -> str:
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name
