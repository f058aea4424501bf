import gc
import mmap
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule
from dft import create_test_engine
from pyscf import dft

from qcflow.engines.tuned.auxbasis import make_auxbasis
from qcflow.engines.tuned.cpu.becke import compute_becke_weights
from qcflow.engines.tuned.cpu.workspace import Workspace
from qcflow.engines.tuned.grid_levels import get_atomic_grid_sizes
from qcflow.engines.tuned.ks import TunedKohnShamMixin
from qcflow.geometry.symmetry import compute_distance_matrix
from qcflow.resources import Resources


@pytest.mark.parametrize(("charge", "basis"), [(0, "6-31g*"), (-1, "3-21g*")])
def test_tuned_engine_matches_pyscf_with_same_grid_and_auxbasis(charge, basis):
    engine, positions, _ = create_test_engine("C=S", method={"basis": basis})
    positions += np.random.default_rng(1).normal(scale=0.1, size=positions.shape)
    actual = engine.run_scf(positions, charge, tolerance=1e-5)
    mol = engine.build_mol(positions, charge)
    reference = dft.KS(mol, xc="b3lypg").density_fit(auxbasis=make_auxbasis(mol))
    reference.grids.atom_grid = get_atomic_grid_sizes(mol)
    assert actual.energy == pytest.approx(reference.run(conv_tol=1e-11).e_tot, abs=1e-5)
    assert engine.compute_gradient(actual) == pytest.approx(
        reference.nuc_grad_method().set(grid_response=True).kernel(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("charge", "functional"), [(0, "b3lyp"), (1, "b3lyp"), (-1, "pbe0"), (0, "pbe"), (1, "cam-b3lyp")]
)
def test_incremental_fock_converges_to_full_fock_result(monkeypatch, charge, functional):
    engine, positions, _ = create_test_engine("C=CC=O", method={"functional": functional})
    guess = engine.run_scf(positions, charge, tolerance=2e-3)
    positions = positions + np.random.default_rng(2).normal(scale=0.03, size=positions.shape)
    actual = engine.run_scf(positions, charge, guess=guess)
    monkeypatch.delattr(TunedKohnShamMixin, "use_incremental_fock")
    expected = engine.run_scf(positions, charge, guess=actual, tolerance=1e-5)
    assert actual.energy == pytest.approx(expected.energy, abs=4e-6)
    assert engine.compute_gradient(actual) == pytest.approx(engine.compute_gradient(expected), abs=6e-5)


def test_coarse_numerics_context_restores_settings():
    engine, positions, _ = create_test_engine("O")
    expected = engine.run_scf(positions).energy
    with engine.use_coarse_numerics():
        assert 1e-6 < abs(engine.run_scf(positions).energy - expected) < 1e-2
    assert engine.run_scf(positions).energy == expected


def test_previous_tensor_is_freed_without_garbage_collector():
    engine, positions, _ = create_test_engine("O")
    gc.disable()
    try:
        engine.run_scf(positions)
        tensor_reference = weakref.ref(engine._tensor_cache["df_tensor"][1])
        engine.run_scf(1.01 * positions)
        assert tensor_reference() is None
    finally:
        gc.enable()


def test_result_is_independent_of_threads_memory_and_block_sizes(monkeypatch):
    results = []
    for resources in (Resources(1, 4000), Resources(3, 100)):
        engine, positions, _ = create_test_engine("C=CC=O", resources)
        scf_result = engine.run_scf(positions)
        results.append([scf_result.energy, *engine.compute_gradient(scf_result).ravel()])
        # The second iteration splits the work into many blocks, as for a large molecule.
        monkeypatch.setattr("qcflow.engines.tuned.cpu.df._MAX_SLICE_ELEMENTS", 1)
        for name in ("_PRODUCTS_PER_BLOCK", "_AO_BATCH_SIZE", "_ELEMENTS_PER_READ"):
            monkeypatch.setattr(f"qcflow.engines.tuned.cpu.df_grad.{name}", 5)
    assert results[1] == pytest.approx(results[0], abs=2e-6)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_tensor_exceeding_memory_budget_is_memory_mapped():
    def get_resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    workspace = Workspace(Resources(memory_mb=510))
    initial_mb = get_resident_mb()
    tensor = workspace.allocate("large", (20, 1_000_000), np.float32)
    workspace.map_blocks(lambda index: tensor[index].fill(index), range(20))
    assert workspace.map_blocks(lambda row: row.mean(), tensor) == pytest.approx(range(20))
    assert get_resident_mb() - initial_mb < 20  # the tensor is 80 MB


def test_cache_allocation_requires_twice_its_size():
    workspace = Workspace(Resources(memory_mb=510))  # 7 MB for tensors
    assert workspace.try_allocate_cache("grid", 3_000_000, np.uint8) is not None
    assert workspace.try_allocate_cache("grid", 4_000_000, np.uint8) is None


@pytest.mark.parametrize("topology", ["chain", "cage"])
def test_cell_screening_preserves_becke_weights(topology):
    # At the centre of a cage, every cell function is very small before normalisation.
    positions = (
        molecule("C60").positions * 1.89 if topology == "cage" else np.arange(40)[:, None] * [2.6, 0, 0]
    )
    points = positions.mean(axis=0)[:, None] + np.random.default_rng(0).normal(scale=0.7, size=(3, 50))
    atom_distances = compute_distance_matrix(positions)
    distance = np.linalg.norm(positions[:, :, None] - points, axis=1)
    mu = (distance[:, None] - distance) / (atom_distances + np.eye(len(atom_distances)))[:, :, None]
    for _ in range(3):
        mu = 1.5 * mu - 0.5 * mu**3
    cell_functions = ((1 - mu) / 2).prod(axis=1)
    actual, _ = compute_becke_weights(points, positions, atom_distances, np.zeros_like(atom_distances))
    assert actual == pytest.approx(cell_functions / cell_functions.sum(axis=0), abs=1e-9)
    assert topology == "cage" or (actual == 0).all(axis=1).sum() > 20


def test_mirror_plane_tolerates_rounding_error():
    engine, positions, mirror = create_test_engine("C=O")
    expected = engine.run_scf(positions, mirror=mirror).energy
    assert engine.run_scf(positions + 1e-12, mirror=mirror).energy == pytest.approx(expected, abs=2e-6)


def test_one_electron_ion_with_empty_beta_spin_has_gradient():
    engine, positions, _ = create_test_engine("[H][H]")
    ion = engine.run_scf(positions, 1)
    assert ion.s_squared == pytest.approx(0.75)
    # The bond of H2+ is longer than that of H2.
    assert np.vdot(engine.compute_gradient(ion), positions) < -0.05


@pytest.mark.parametrize(
    ("method", "expected_name"),
    [
        ({}, "tuned"),
        ({"functional": "pbe0", "basis": "def2-svp"}, "tuned"),
        ({"functional": "cam-b3lyp"}, "tuned"),
        ({"functional": "wb97x-d"}, "tuned"),
        ({"functional": "wb97x-v"}, "pyscf"),
        ({"functional": "rsh(0.3,0.5,-0.7)+pbe,pbe"}, "pyscf"),  # negative exchange at short range
        ({"functional": "tpss"}, "pyscf"),
        ({"basis": "def2-tzvp"}, "pyscf"),
    ],
)
def test_method_selects_tuned_engine_or_pyscf_fallback(method, expected_name):
    assert create_test_engine("O", method=method)[0].name == expected_name


def test_freshly_compiled_and_cached_kernels_give_identical_results(tmp_path):
    script = (
        "from dft import create_test_engine; engine, positions, _ = create_test_engine('C=S'); "
        "scf_result = engine.run_scf(positions); "
        "print(scf_result.energy, engine.compute_gradient(scf_result).tolist())"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    env["OMP_NUM_THREADS"] = "1"  # with several threads, rounding is nondeterministic
    expected = subprocess.check_output([sys.executable, "-c", script], env=env)
    assert any(tmp_path.rglob("*.nbc"))
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == expected
