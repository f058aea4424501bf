"""A range-separated hybrid: its time relative to B3LYP's, and its errors against stock PySCF.

    python benchmarks/range_separated.py [--functional NAME] [--basis NAME] [--no-stock] [SMILES ...]

Each time is the CPU time of the default recipe on one thread, after a warm-up. The references are
density-fitted PySCF's single points at qcflow's minima: λ from the four energies, and S1 by TD-DFT.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import describe_machine
from pyscf import dft, gto

from qcflow.engines.functionals import get_xc_code
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.properties.reorganisation import compute_four_point_energies
from qcflow.recipe import CARRIER_CHARGES, Method, Recipe, Spectrum
from qcflow.record import Minimum, Record
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.units import HARTREE_EV
from qcflow.workflow.molecule import compute_molecule

MOLECULES = ["c1ccsc1", "c1cc2sccc2s1"]


def time_recipe(smiles: str, recipe: Recipe, project_directory: Path) -> tuple[float, Record]:
    """Compute the parts of `recipe` that the project lacks. Return the CPU time in seconds and the record."""
    start_time = time.process_time()
    record_store = RecordStore(project_directory, recipe.key, canonicalize_smiles(smiles))
    record = compute_molecule(record_store, recipe, Resources(threads=1))
    if record.failures:
        raise SystemExit(f"{smiles} failed: {record.failures}")
    return time.process_time() - start_time, record


def run_stock_scf(symbols: list[str], minimum: Minimum, charge: int, method: Method) -> dft.rks.KohnShamDFT:
    atoms = list(zip(symbols, minimum.positions_angstrom, strict=True))
    mol = gto.M(atom=atoms, basis=method.basis, charge=charge, spin=abs(charge), verbose=0)
    mf = dft.KS(mol, xc=get_xc_code(method.functional)).density_fit().run(conv_tol=1e-8)
    assert mf.converged
    return mf


def print_stock_errors(record: Record, method: Method) -> None:
    assert record.neutral is not None
    neutral_mf = run_stock_scf(record.symbols, record.neutral, 0, method)
    comparisons = {}
    for carrier, ion in record.ions.items():
        charge = CARRIER_CHARGES[carrier]
        stock_eh = (
            run_stock_scf(record.symbols, record.neutral, charge, method).e_tot
            - run_stock_scf(record.symbols, ion, charge, method).e_tot
            + run_stock_scf(record.symbols, ion, 0, method).e_tot
            - neutral_mf.e_tot
        )
        lambda_ev = compute_four_point_energies(record.neutral, ion).reorganisation_ev
        comparisons[f"λ {carrier}"] = lambda_ev, stock_eh * HARTREE_EV
    td = neutral_mf.TDDFT().run(nstates=3, conv_tol=1e-3)
    assert np.all(td.converged)
    (spectrum,) = record.spectra.values()
    comparisons["S1"] = spectrum.energies_ev[0], td.e[0] * HARTREE_EV
    for name, (qcflow_ev, stock_ev) in comparisons.items():
        error_mev = 1000 * (qcflow_ev - stock_ev)
        print(
            f"  {name}: {qcflow_ev:.4f} eV, stock {stock_ev:.4f} eV, error {error_mev:+.1f} meV", flush=True
        )


def main(molecules: list[str], method: Method, compare_with_stock: bool, project_directory: Path) -> None:
    print(f"{describe_machine()}; {method.functional}/{method.basis}")
    spectrum_recipe = Recipe(method=method, spectrum=Spectrum())
    time_recipe("C=O", spectrum_recipe, project_directory / "warm-up")
    for smiles in molecules:
        b3lyp_seconds, b3lyp_record = time_recipe(
            smiles, Recipe(method=Method(basis=method.basis)), project_directory
        )
        seconds, record = time_recipe(smiles, Recipe(method=method), project_directory)
        provenance = record.provenance[-1]
        print(
            f"{smiles}: {seconds:.1f} s and {provenance.gradients} gradients on engine {provenance.engine}, "
            f"B3LYP {b3lyp_seconds:.1f} s and {b3lyp_record.provenance[-1].gradients}, "
            f"ratio {seconds / b3lyp_seconds:.2f}",
            flush=True,
        )
        if compare_with_stock:
            print_stock_errors(time_recipe(smiles, spectrum_recipe, project_directory)[1], method)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("smiles", nargs="*", default=MOLECULES)
    parser.add_argument("--functional", default="cam-b3lyp", help="one without a dispersion term")
    parser.add_argument("--basis", default="6-31g*")
    parser.add_argument("--no-stock", action="store_true", help="measure only the times")
    arguments = parser.parse_args()
    selected_method = Method(functional=arguments.functional, basis=arguments.basis)
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(arguments.smiles, selected_method, not arguments.no_stock, Path(scratch_directory))
