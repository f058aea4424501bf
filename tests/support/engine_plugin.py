"""An engine plugin without PySCF: GFN2-xTB energies and gradients, with fixed model orbitals."""

import numpy as np

from qcflow.engines.base import TIGHT_SCF_TOLERANCE, Engine
from qcflow.engines.registry import EngineSpec, register_engine
from qcflow.engines.scf_result import ScfResult
from qcflow.engines.xtb import XtbCalculator
from qcflow.record import Excitations

ORBITAL_SPACING_EH = 0.2


class ModelEngine(Engine):
    """An atom has as many orthonormal AOs as electrons, and each AO is a molecular orbital."""

    name = "xtb-model"

    def run_scf(self, positions, charge=0, *, guess=None, mirror=None, tolerance=TIGHT_SCF_TOLERANCE):
        nao = int(self.atomic_numbers.sum())
        electron_count = nao - charge
        if electron_count % 2:
            mo_occ = 1.0 * (np.arange(nao) < [[electron_count // 2 + 1], [electron_count // 2]])
        else:
            mo_occ = 2.0 * (np.arange(nao) < [[electron_count // 2]])
        return ScfResult(
            positions=np.array(positions),
            charge=charge,
            mirror=mirror,
            energy=XtbCalculator(self.atomic_numbers, charge).compute_energy_and_gradient(positions)[0],
            s_squared=0.75 * (electron_count % 2),
            residual=0.0,
            repairs=(),
            mo_coeff=np.tile(np.eye(nao), (len(mo_occ), 1, 1)),
            mo_occ=mo_occ,
            mo_energy=np.tile(ORBITAL_SPACING_EH * (np.arange(nao) - nao // 2), (len(mo_occ), 1)),
        )

    def run_mom_scf(self, guess, tolerance, max_cycles):
        return self.run_scf(guess.positions, guess.charge, mirror=guess.mirror)

    def find_instability(self, scf_result):
        return None

    def drop_broken_mirror(self, guess):
        return guess

    def compute_raw_gradient(self, scf_result):
        calculator = XtbCalculator(self.atomic_numbers, scf_result.charge)
        return calculator.compute_energy_and_gradient(scf_result.positions)[1]

    def compute_excitations(self, scf_result, spectrum):
        return Excitations(energies_ev=[spectrum.cutoff_ev + 1], oscillator_strengths=[0.1])

    def compute_dipole(self, scf_result):
        calculator = XtbCalculator(self.atomic_numbers, scf_result.charge)
        return calculator.compute_properties(scf_result.positions)["dipole"]

    def compute_lowdin_orbitals(self, scf_result):
        return scf_result.mo_coeff

    def get_ao_ranges(self):
        stops = np.cumsum(self.atomic_numbers)
        return np.column_stack([stops - self.atomic_numbers, stops])

    def has_high_exact_exchange(self):
        return False


register_engine(
    EngineSpec(name="xtb-model", factories={"cpu": ModelEngine}, estimate_relative_cost=lambda method: 0.01)
)
