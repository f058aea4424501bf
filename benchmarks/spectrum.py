"""qcflow's TD-DFT against stock PySCF's: the same states at the same geometry, on the same cores.

    python benchmarks/spectrum.py [SMILES ...]

qcflow's time is that of the whole command that adds a spectrum to a finished project. Both include one SCF.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ase import Atoms
from harness import ProcessTimer, describe_machine

from qcflow.molecules.identity import canonicalize_smiles

# Anthracene, and a push-pull dye: an aminothiophene donor on a dicyanovinyl acceptor.
MOLECULES = ["c1ccc2cc3ccccc3cc2c1", "Nc1ccc(C=C(C#N)C#N)s1"]
GEOMETRY_RECIPE_TOML = 'carriers = ["hole"]\n[relaxation]\ncurvature = "none"\n'


def main(molecules: list[str], work_directory: Path) -> None:
    print(describe_machine())
    timer = ProcessTimer(work_directory)
    (work_directory / "geometry.toml").write_text(GEOMETRY_RECIPE_TOML)
    (work_directory / "spectrum.toml").write_text(GEOMETRY_RECIPE_TOML + "[spectrum]\n")
    timer.time_qcflow_run("C=O", "project", work_directory / "spectrum.toml")
    for smiles in map(canonicalize_smiles, molecules):
        timer.time_qcflow_run(smiles, "project", work_directory / "geometry.toml")
        qcflow_seconds, record = timer.time_qcflow_run(smiles, "project", work_directory / "spectrum.toml")
        (spectrum,) = record.spectra.values()
        assert record.neutral is not None
        minimum = Atoms(record.symbols, record.neutral.positions_angstrom)
        stock_seconds, stock_result = timer.time_script(
            "stock_pyscf.py", minimum, "spectrum", len(spectrum.energies_ev)
        )
        assert stock_result is not None
        ratio = stock_seconds / qcflow_seconds
        print(f"{smiles}: {qcflow_seconds:.1f} s, stock {stock_seconds:.0f} s, ratio {ratio:.1f}")
        print("      eV  stock eV        f  stock f")
        for state in np.transpose(
            [
                spectrum.energies_ev,
                stock_result["energies"],
                spectrum.oscillator_strengths,
                stock_result["strengths"],
            ]
        ):
            print("{:8.4f}{:10.4f}{:9.4f}{:9.4f}".format(*state), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("smiles", nargs="*", default=MOLECULES)
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(parser.parse_args().smiles, Path(scratch_directory))
