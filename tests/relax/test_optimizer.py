import logging
from dataclasses import replace

import numpy as np
import pytest
from dft import create_test_engine

from qcflow.errors import CalculationError
from qcflow.geometry.symmetry import compute_rmsd
from qcflow.relax import optimizer
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.optimizer import MAX_GRADIENT_EH_BOHR, relax_geometry


def relax_molecule(smiles, max_steps=50, checkpoint=None):
    engine, positions, mirror = create_test_engine(smiles)
    initial_state = engine.run_scf(positions, mirror=mirror)
    return relax_geometry(engine, initial_state, max_steps, checkpoint or Checkpoint()), engine


@pytest.mark.parametrize("smiles", ["C=O", "CC#N"])
def test_relaxation_converges_within_six_steps(smiles):
    stationary_point, engine = relax_molecule(smiles)
    assert (stationary_point.optimiser, stationary_point.step_count) == ("guided", engine.gradient_count)
    assert stationary_point.step_count <= 6
    assert (
        np.abs(engine.compute_gradient(engine.run_scf(stationary_point.scf_result.positions))).max()
        < MAX_GRADIENT_EH_BOHR
    )


def test_exceeding_step_limit_raises():
    with pytest.raises(CalculationError, match="did not converge in 2 steps") as exc_info:
        relax_molecule("C=O", max_steps=2)
    assert exc_info.value.cause == "optimisation"


def test_step_that_raises_energy_is_rejected(monkeypatch):
    expected = relax_molecule("C=O")[0]
    minimize_energy = optimizer.minimize_energy
    trust_radii = []

    def scale_first_step(energy_function, initial_geometry, **options):
        result = minimize_energy(energy_function, initial_geometry, **options)
        trust_radii.append(options["trust_radius"])
        return (
            replace(
                result,
                geometry=initial_geometry.coordinates.evaluate_geometry(1.1 * initial_geometry.positions),
            )
            if len(trust_radii) == 1
            else result
        )

    monkeypatch.setattr(optimizer, "minimize_energy", scale_first_step)
    engine, positions, mirror = create_test_engine("C=O")
    accepted_positions = []
    stationary_point = relax_geometry(
        engine,
        engine.run_scf(positions, mirror=mirror),
        50,
        Checkpoint(),
        step_callback=accepted_positions.append,
    )
    assert np.array_equal(accepted_positions[1], positions)
    assert trust_radii[1] < trust_radii[0] / 2
    assert compute_rmsd(stationary_point.scf_result.positions, expected.scf_result.positions) < 1e-3


def test_xtb_failure_falls_back_to_geometric_without_changing_logging(monkeypatch, capfd, tmp_path):
    expected = relax_molecule("C=O")[0]

    def raise_xtb_error(*_):
        raise CalculationError("embedding", "GFN2-xTB failed")

    monkeypatch.setattr("qcflow.engines.xtb.XtbCalculator.compute_energy_and_gradient", raise_xtb_error)
    monkeypatch.chdir(tmp_path)
    handlers = list(logging.root.handlers)
    level = logging.root.level
    checkpoint = Checkpoint()
    stationary_point, _ = relax_molecule("C=O", checkpoint=checkpoint)
    assert stationary_point.optimiser == "geometric"
    assert compute_rmsd(stationary_point.scf_result.positions, expected.scf_result.positions) < 1e-3
    assert not stationary_point.scf_result.positions[:, 2].any()
    assert (logging.root.handlers, logging.root.level) == (handlers, level)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())

    resumed_point, engine = relax_molecule("C=O", checkpoint=checkpoint)
    assert (resumed_point.scf_result.energy, engine.gradient_count) == (stationary_point.scf_result.energy, 0)


def test_step_is_shortened_after_scf_failure(monkeypatch):
    engine, positions, mirror = create_test_engine("C=O")
    initial_state = engine.run_scf(1.05 * positions, mirror=mirror)
    run_scf = engine.run_scf
    step_rmsds = []

    def fail_first_scf(positions, *arguments, **options):
        step_rmsds.append(compute_rmsd(positions, initial_state.positions))
        if len(step_rmsds) == 1:
            raise CalculationError("scf", "the SCF did not converge")
        return run_scf(positions, *arguments, **options)

    monkeypatch.setattr(engine, "run_scf", fail_first_scf)
    assert relax_geometry(engine, initial_state, 50, Checkpoint()).optimiser == "guided"
    assert step_rmsds[1] < step_rmsds[0] / 2


def test_repeated_scf_failures_fall_back_to_geometric(monkeypatch):
    engine, positions, mirror = create_test_engine("C=O")
    initial_state = engine.run_scf(positions, mirror=mirror)
    run_scf = engine.run_scf
    minimize_energy = optimizer.minimize_energy
    failed_positions = []

    def scale_every_step(energy_function, initial_geometry, **options):
        return replace(
            minimize_energy(energy_function, initial_geometry, **options),
            geometry=initial_geometry.coordinates.evaluate_geometry(9 * positions),
        )

    def fail_distant_scf(trial_positions, *arguments, **options):
        if compute_rmsd(trial_positions, positions) > 1:
            failed_positions.append(trial_positions)
            assert len(failed_positions) < 10
            raise CalculationError("scf", "the SCF did not converge")
        return run_scf(trial_positions, *arguments, **options)

    monkeypatch.setattr(optimizer, "minimize_energy", scale_every_step)
    monkeypatch.setattr(engine, "run_scf", fail_distant_scf)
    assert relax_geometry(engine, initial_state, 50, Checkpoint()).optimiser == "geometric"
