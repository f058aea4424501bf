"""The Psi4 reference: a typical user script, with density fitting and Psi4's default optimiser.

python stock_psi4.py START.xyz lambda

Run it in a directory that contains the basis set as start.gbs, since Psi4's library has no 3-21G*.
"""

import json
import os
import sys
from pathlib import Path

import psi4


def prepare_charge_state(geometry: psi4.core.Molecule, charge: int) -> psi4.core.Molecule:
    molecule = geometry.clone()
    molecule.set_molecular_charge(charge)
    molecule.set_multiplicity(1 + abs(charge))
    psi4.set_options({"reference": "uks" if charge else "rks"})
    return molecule


def compute_lambdas(initial_geometry: psi4.core.Molecule) -> dict:
    energies: list[float] = []

    def optimize_geometry(geometry: psi4.core.Molecule, charge: int) -> tuple[psi4.core.Molecule, float]:
        energy, wavefunction, history = psi4.optimize(
            "b3lyp", molecule=prepare_charge_state(geometry, charge), return_wfn=True, return_history=True
        )
        energies.extend(history["energy"])
        return wavefunction.molecule(), energy

    neutral_geometry, neutral_eh = optimize_geometry(initial_geometry, 0)
    lambdas_ev = {}
    for carrier, charge in (("hole", 1), ("electron", -1)):
        vertical_index = len(energies)
        ion_geometry, ion_eh = optimize_geometry(neutral_geometry, charge)
        neutral_at_ion_eh = psi4.energy("b3lyp", molecule=prepare_charge_state(ion_geometry, 0))
        lambda_eh = energies[vertical_index] - ion_eh + neutral_at_ion_eh - neutral_eh
        lambdas_ev[carrier] = lambda_eh * psi4.constants.hartree2ev
    return lambdas_ev | {"gradients": len(energies)}


if __name__ == "__main__":
    psi4.core.set_output_file("psi4.out")
    psi4.set_memory("4 GB")
    psi4.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    psi4.set_options({"basis": "start", "scf_type": "df"})
    print(json.dumps(compute_lambdas(psi4.geometry(Path(sys.argv[1]).read_text()))))
