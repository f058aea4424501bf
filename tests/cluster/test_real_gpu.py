import numpy as np
import pandas
import pytest
from dft import create_test_engine

import qcflow
from qcflow.engines import scf
from qcflow.recipe import Spectrum, load_recipe
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.units import HARTREE_EV


@pytest.mark.gpu
def test_cpu_and_gpu_results_agree(tmp_path):
    molecules = ["c1ccsc1", "O=C1C=CC(=O)C=C1"]
    cpu_table, gpu_table = (
        qcflow.run(molecules, tmp_path / device, "acceptor", device=device) for device in ("cpu", "gpu")
    )
    assert set(gpu_table.status) == {"done"}
    columns = ["lambda_h_ev", "lambda_e_ev", "homo_ev", "lumo_ev", "s1_ev"]
    pandas.testing.assert_frame_equal(gpu_table[columns], cpu_table[columns], rtol=0, atol=2e-3)
    record = RecordStore(tmp_path / "gpu", load_recipe("acceptor").key, "c1ccsc1").load_record()
    assert {provenance.device for provenance in record.provenance} == {"gpu"}


# Each kind of functional and basis set takes another code path in GPU4PySCF.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("smiles", "method"),
    [
        ("C=O", {"functional": "pbe"}),
        ("C=O", {"functional": "svwn"}),
        ("C=O", {"functional": "tpssh"}),
        ("C=O", {"functional": "cam-b3lyp", "basis": "6-31g*"}),
        ("C=O", {"functional": "wb97x", "basis": "def2-svp"}),
        ("C=O", {"functional": "hse06"}),
        ("[H][H]", {"functional": "wb97x-v"}),
        ("O", {"functional": "wb97x-d"}),
        ("O", {"functional": "wb97x-d3"}),
        ("O", {"functional": "lc-whpbe"}),
        ("O", {"functional": "m06-2x"}),
        ("O", {"functional": "cf22d"}),
        ("O", {"basis": "ccecp-cc-pvdz"}),
        ("C=O", {"basis": "6-31+g*"}),
        ("C=S", {"basis": "cc-pvdz"}),
        ("O", {"basis": "def2-tzvp"}),
        ("C=[Te]", {}),
        ("[TeH2]", {"engine": "pyscf"}),
        ("C=[Te]", {"basis": "def2-svp"}),
        ("C=[Se]", {"basis": "lanl2dz"}),
        ("[H][H]", {}),
    ],
    ids=str,
)
def test_cpu_and_gpu_engines_agree(smiles, method):
    results = {}
    for device in ("gpu", "cpu"):
        engine, positions, _ = create_test_engine(smiles, Resources(device=device), method=method)
        positions += np.random.default_rng(0).normal(scale=0.05, size=positions.shape)
        neutral = engine.run_scf(positions, tolerance=2e-5)
        cation = engine.run_scf(
            positions, 1, guess=neutral.make_ion_guess(1, neutral.homo_index), tolerance=2e-5
        )
        results[device] = (
            (cation.energy - neutral.energy) * HARTREE_EV,
            np.array([engine.compute_gradient(neutral), engine.compute_gradient(cation)]),
            engine.compute_excitations(neutral, Spectrum()).energies_ev[0],
        )
    ionisation_error_ev, gradient_error, excitation_error_ev = (
        np.abs(gpu_value - cpu_value).max()
        for gpu_value, cpu_value in zip(results["gpu"], results["cpu"], strict=True)
    )
    assert ionisation_error_ev < 1e-3
    assert gradient_error < 5e-5
    assert excitation_error_ev < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("charge", [0, 1])
def test_second_order_solver_converges_on_gpu(charge, monkeypatch):
    engine, positions, _ = create_test_engine("C=O", Resources(device="gpu"))
    expected_energy = engine.run_scf(positions, charge).energy
    iterate_scf = scf.iterate_scf
    monkeypatch.setattr(
        scf,
        "iterate_scf",
        lambda mf, guess, tolerance, max_cycles, level_shift=0.0: iterate_scf(mf, guess, tolerance, 2),
    )
    scf_result = engine.run_scf(positions, charge)
    assert scf_result.repairs[-1] == "second-order"
    assert scf_result.energy == pytest.approx(expected_energy, abs=3e-6)


@pytest.mark.gpu
def test_cpu_and_gpu_agree_on_triplet_and_stability():
    energies = {}
    for device in ("gpu", "cpu"):
        engine, positions, _ = create_test_engine("O", Resources(device=device))
        neutral = engine.run_scf(positions)
        triplet = engine.run_scf(positions, guess=neutral.make_triplet_guess())
        excited_cation = engine.run_mom_scf(neutral.make_ion_guess(1, neutral.homo_index - 1), 1e-4, 30)
        cation = engine.run_mom_scf(engine.find_instability(excited_cation), 1e-4, 30)
        assert engine.find_instability(cation) is None
        energies[device] = [triplet.energy, excited_cation.energy, cation.energy]
    assert energies["gpu"] == pytest.approx(energies["cpu"], abs=1e-5)


@pytest.mark.gpu
def test_workers_that_share_gpu_agree_with_one_worker(tmp_path):
    molecules = ["c1ccsc1", "c1ccoc1", "c1ccc2ccccc2c1", "O=C1C=CC(=O)C=C1"]
    shared_table, exclusive_table = (
        qcflow.run(molecules, tmp_path / str(count), "acceptor", device="gpu", workers_per_gpu=count)
        for count in (4, 1)
    )
    assert set(shared_table.status) == {"done"}
    columns = ["lambda_h_ev", "lambda_e_ev", "homo_ev", "s1_ev"]
    pandas.testing.assert_frame_equal(shared_table[columns], exclusive_table[columns], rtol=0, atol=1e-3)


# Without the retry on a whole GPU, which would hide a budget that does not work.
@pytest.mark.gpu
def test_budget_limits_device_memory_and_changes_no_result():
    results = []
    for budget_mb in (1000, None):
        resources = Resources(device="gpu", device_memory_mb=budget_mb)
        engine, positions, _ = create_test_engine("c1ccc2cc3ccccc3cc2c1", resources)
        cation = engine.run_scf(positions, 1, tolerance=1e-6)
        results.append(np.append(engine.compute_gradient(cation), cation.energy))
        if budget_mb:
            import cupy
            from gpu4pyscf.lib.cupy_helper import get_avail_mem

            assert get_avail_mem() <= budget_mb * 2**20
            with pytest.raises(MemoryError):
                cupy.empty(1001 * 2**20, dtype=np.uint8)
    assert results[0] == pytest.approx(results[1], abs=1e-6)
