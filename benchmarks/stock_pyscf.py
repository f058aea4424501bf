"""The PySCF reference: a typical user script, with density fitting and default settings.

python stock_pyscf.py START.xyz lambda|gradient
python stock_pyscf.py MINIMUM.xyz spectrum ROOTS
"""

import json
import sys
from collections.abc import Callable

from pyscf import dft, gto
from pyscf.data.nist import HARTREE2EV
from pyscf.geomopt import geometric_solver


def build_mean_field(mol: gto.Mole, charge: int) -> dft.rks.KohnShamDFT:
    mol = mol.copy()
    mol.charge = charge
    mol.spin = abs(charge)
    return dft.KS(mol.build(), xc="b3lypg").density_fit()


def compute_energy(mf: dft.rks.KohnShamDFT) -> float:
    mf.run()
    assert mf.converged
    return mf.e_tot


def compute_lambdas(initial_mol: gto.Mole, mean_field_factory: Callable = build_mean_field) -> dict:
    energies: list[float] = []

    def optimize_geometry(mol: gto.Mole, charge: int) -> tuple[gto.Mole, float]:
        is_converged, minimum = geometric_solver.kernel(
            mean_field_factory(mol, charge), callback=lambda step: energies.append(step["energy"])
        )
        assert is_converged
        return minimum, energies[-1]

    neutral_mol, neutral_eh = optimize_geometry(initial_mol, 0)
    lambdas_ev = {}
    for carrier, charge in (("hole", 1), ("electron", -1)):
        vertical_index = len(energies)
        ion_mol, ion_eh = optimize_geometry(neutral_mol, charge)
        neutral_at_ion_eh = compute_energy(mean_field_factory(ion_mol, 0))
        lambdas_ev[carrier] = (
            energies[vertical_index] - ion_eh + neutral_at_ion_eh - neutral_eh
        ) * HARTREE2EV
    return lambdas_ev | {"gradients": len(energies)}


def compute_gradient(mol: gto.Mole) -> dict:
    mol.max_memory = 6000  # MB, the same limit as qcflow's
    mf = build_mean_field(mol, 0).run()
    assert mf.converged
    return {"gradient": mf.nuc_grad_method().kernel().tolist()}


def compute_spectrum(minimum: gto.Mole, root_count: int) -> dict:
    td = build_mean_field(minimum, 0).run().TDDFT().run(nstates=root_count)
    assert all(td.converged)
    return {"energies": (td.e * HARTREE2EV).tolist(), "strengths": td.oscillator_strength().tolist()}


if __name__ == "__main__":
    xyz_path, task_name, *options = sys.argv[1:]
    molecule = gto.M(atom=xyz_path, basis="3-21g*", verbose=0)
    tasks: dict[str, Callable[..., dict]] = {
        "lambda": compute_lambdas,
        "gradient": compute_gradient,
        "spectrum": compute_spectrum,
    }
    print(json.dumps(tasks[task_name](molecule, *map(int, options))))
