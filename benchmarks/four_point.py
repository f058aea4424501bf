"""qcflow against stock PySCF and Psi4: λh and λe of the same molecules, each program on one core.

    python benchmarks/four_point.py [--psi4 PYTHON] [SMILES ...]

Each time is that of a whole process, after a warm-up. The reference programs start from qcflow's conformer;
only qcflow's time includes the conformer search. Each core runs all the programs on one molecule at a time.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from statistics import geometric_mean

from ase import Atoms
from harness import CORES, ProcessTimer, describe_machine
from pyscf import gto

from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.properties.reorganisation import compute_four_point_energies

# The slowest first, so that the cores finish together.
MOLECULES = ["N#Cc1ccc(cc1)-c1ccc(OC)s1", "c1csc(c1)-c1cccs1", "c1ccc2ccccc2c1", "c1cc2sccc2s1"]


@dataclass(frozen=True)
class ReferenceProgram:
    name: str
    script: str
    python: str
    timeout_factor: float | None  # in multiples of qcflow's time

    def time_four_point(
        self, timer: ProcessTimer, initial_atoms: Atoms, qcflow_seconds: float | None = None
    ) -> tuple[float, dict | None]:
        (timer.work_directory / "start.gbs").write_text(format_psi4_basis(initial_atoms))
        timeout_seconds = qcflow_seconds and self.timeout_factor and qcflow_seconds * self.timeout_factor
        return timer.time_script(
            self.script, initial_atoms, "lambda", python=self.python, timeout_seconds=timeout_seconds
        )


def format_psi4_basis(atoms: Atoms) -> str:
    """Return 3-21G* with spherical functions, in the format that Psi4 reads."""
    lines = ["spherical", "****"]
    for symbol in sorted(set(atoms.symbols)):
        lines.append(f"{symbol} 0")
        for angular_momentum, *primitives in gto.basis.load("3-21g*", symbol):
            lines.append(f"{'SPDF'[angular_momentum]} {len(primitives)} 1.00")
            lines += [f"{exponent:.10f} {coefficient:.10f}" for exponent, coefficient in primitives]
        lines.append("****")
    return "\n".join(lines) + "\n"


def compare_programs(
    timer: ProcessTimer, smiles: str, programs: list[ReferenceProgram]
) -> list[tuple[float, bool]]:
    """Return, for each reference program, its time divided by qcflow's and whether it timed out."""

    def print_timing(program_name: str, seconds: float, text: str) -> None:
        print(f"{smiles:<28}{program_name:<20}{seconds:8.1f} s  {text}", flush=True)

    qcflow_seconds, record = timer.time_qcflow_run(smiles, "stationary", "lambda-stationary")
    assert record.neutral is not None
    lambdas_ev = {
        name: compute_four_point_energies(record.neutral, ion).reorganisation_ev
        for name, ion in record.ions.items()
    }
    lambda_text = "λh {hole:.4f}, λe {electron:.4f} eV".format(**lambdas_ev)
    print_timing(
        "lambda-stationary", qcflow_seconds, f"{record.provenance[-1].gradients} gradients, {lambda_text}"
    )
    seconds, verified_record = timer.time_qcflow_run(smiles, "default", "lambda")
    saddle_count = sum(
        len(minimum.saddle_energies_eh) for minimum in verified_record.get_geometries().values()
    )
    overhead_text = f"{seconds / qcflow_seconds - 1:.0%} overhead, {saddle_count} saddle points followed"
    print_timing("lambda", seconds, f"{verified_record.provenance[-1].gradients} gradients, {overhead_text}")
    timings = []
    for program in programs:
        seconds, result = program.time_four_point(timer, embed_molecule(smiles), qcflow_seconds)
        timings.append((seconds / qcflow_seconds, result is None))
        text = "timed out"
        if result:
            differences = ", ".join(f"{1000 * (lambdas_ev[name] - result[name]):+.1f}" for name in lambdas_ev)
            text = f"{result['gradients']} gradients, qcflow's λh and λe differ by {differences} meV"
        print_timing(program.name, seconds, f"ratio {seconds / qcflow_seconds:.1f}, {text}")
    return timings


def main(molecules: list[str], programs: list[ReferenceProgram], scratch_directory: Path) -> None:
    print(describe_machine())
    idle_timers: SimpleQueue[ProcessTimer] = SimpleQueue()
    for core in CORES:
        idle_timers.put(timer := ProcessTimer(scratch_directory / f"core{core}", (core,)))
    timer.time_qcflow_run("C=O", "warm-up", "lambda")
    for program in programs:
        program.time_four_point(timer, embed_molecule("C=O"), qcflow_seconds=0.3)

    def compare_on_idle_core(smiles: str) -> list[tuple[float, bool]]:
        timer = idle_timers.get()
        try:
            return compare_programs(timer, canonicalize_smiles(smiles), programs)
        finally:
            idle_timers.put(timer)

    with ThreadPoolExecutor(len(CORES)) as pool:
        timings_by_program = list(zip(*pool.map(compare_on_idle_core, molecules), strict=True))
    for program, timings in zip(programs, timings_by_program, strict=True):
        ratios, timeout_flags = zip(*timings, strict=True)
        mean_text = f"{'over ' * any(timeout_flags)}{geometric_mean(ratios):.1f}"
        print(f"geometric mean: {mean_text} times the speed of {program.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("smiles", nargs="*", default=MOLECULES)
    parser.add_argument("--psi4", metavar="PYTHON", help="the Python of an environment that has Psi4")
    parser.add_argument("--without-pyscf", action="store_true", help="skip the slowest reference program")
    for name in ("pyscf", "psi4"):
        parser.add_argument(
            f"--stop-{name}", type=float, metavar="N", help="time out at N times qcflow's time"
        )
    options = parser.parse_args()
    programs = [ReferenceProgram("stock PySCF", "stock_pyscf.py", sys.executable, options.stop_pyscf)]
    if options.without_pyscf:
        programs.clear()
    if options.psi4:
        programs.append(ReferenceProgram("Psi4", "stock_psi4.py", options.psi4, options.stop_psi4))
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(options.smiles, programs, Path(scratch_directory))
