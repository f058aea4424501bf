"""Whether a vertical ion is in its lowest state, against stock UKS with stability analysis.

python benchmarks/states.py [SMILES ...]

Both use qcflow's neutral geometry. Stock PySCF has exact integrals and its level-1 grid, starts from its
default guess, and follows each internal instability. A positive difference means that qcflow's ion has the
higher energy.
"""

import argparse

from pyscf import dft, gto

from qcflow.engines.pyscf_base import PyscfEngineBase
from qcflow.engines.registry import make_engine
from qcflow.geometry.symmetry import get_standard_orientation
from qcflow.molecules.embed import embed_molecule
from qcflow.recipe import load_recipe
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.optimizer import relax_geometry
from qcflow.relax.states import find_lowest_state
from qcflow.resources import Resources
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

NITRO_SMILES = [
    *("C=C[N+](=O)[O-]", "C[N+](=O)[O-]", "C#C[N+](=O)[O-]", "N#C[N+](=O)[O-]", "O=[N+]([O-])c1ccccc1"),
    *("O=[N+]([O-])c1cccs1", "O=[N+]([O-])c1ccco1", "O=[N+]([O-])c1cccnc1", "N#CC=C[N+](=O)[O-]"),
    *("O=CC=C[N+](=O)[O-]", "O=[N+]([O-])C=C[N+](=O)[O-]", "N[N+](=O)[O-]"),
]
CARBONYL_SMILES = [
    *("O=CC=O", "C=CC=O", "O=C1C=CC(=O)C=C1", "O=C1C=CC(=O)O1", "O=C1C=CC(=O)N1", "O=Cc1ccco1"),
    *("O=Cc1ccccc1", "NC=O", "O=C1C=CC=C1", "O=CC#N", "O=CC=CC=O"),
]
AZINE_SMILES = [
    "c1ccncc1",
    "c1cnccn1",
    "c1cncnc1",
    "c1ccnnc1",
    "c1ncncn1",
    "c1nncnn1",
    "c1cnncn1",
    "N#Cc1cnccn1",
]
MAX_STABILITY_ITERATIONS = 4


def build_stock_mean_field(mol: gto.Mole) -> dft.rks.KohnShamDFT:
    mf = dft.KS(mol, xc="b3lypg")
    mf.grids.level = 1
    return mf.set(conv_tol=1e-7)


def solve_stable_ion(mol: gto.Mole) -> dft.rks.KohnShamDFT:
    mf = build_stock_mean_field(mol).run(max_cycle=30)
    for _ in range(MAX_STABILITY_ITERATIONS):
        if not mf.converged:
            mf = mf.newton().run()
        mo_coeff, _, is_stable, _ = mf.stability(return_status=True, nroots=1)
        if is_stable:
            break
        mf = mf.newton().run(mo_coeff, mf.mo_occ)
    return mf


def compare_states(smiles: str, charges: tuple[int, ...]) -> None:
    atoms = embed_molecule(smiles)
    positions, mirror = get_standard_orientation(atoms.numbers, atoms.positions / BOHR_ANGSTROM)
    engine = make_engine(atoms.numbers, load_recipe(), Resources())
    assert isinstance(engine, PyscfEngineBase)
    neutral = relax_geometry(engine, engine.run_scf(positions, mirror=mirror), 100, Checkpoint()).scf_result
    positions = neutral.positions
    stock_neutral_eh = build_stock_mean_field(engine.build_mol(positions)).kernel()
    for charge in charges:
        ion = find_lowest_state(engine, neutral, charge)
        stock_ion = solve_stable_ion(engine.build_mol(positions, charge))
        qcflow_ev = (ion.energy - neutral.energy) * HARTREE_EV
        stock_ev = (stock_ion.e_tot - stock_neutral_eh) * HARTREE_EV
        print(
            f"{smiles:<30}{charge:+d} {qcflow_ev:8.4f} {ion.s_squared:.3f} "
            f"{stock_ev:8.4f} {stock_ion.spin_square()[0]:.3f} {1000 * (qcflow_ev - stock_ev):7.1f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("smiles", nargs="*")
    molecules = parser.parse_args().smiles
    print("charge; E(ion) - E(neutral) in eV and <S²> for qcflow, then for stock PySCF; difference in meV")
    # Near-degenerate lone-pair states occur in cations, so each group has all cations but only three anions.
    for group in [molecules] if molecules else [NITRO_SMILES, CARBONYL_SMILES, AZINE_SMILES]:
        for index, smiles in enumerate(group):
            compare_states(smiles, (1, -1) if molecules or index < 3 else (1,))
