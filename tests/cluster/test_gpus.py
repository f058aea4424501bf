"""Tests of qcflow's GPU code path against a fake GPU4PySCF. No real GPU is used."""

import sys
from unittest.mock import Mock

import fake_workflow
import numpy as np
import pytest

import qcflow
from qcflow.cluster import gpus, local
from qcflow.cluster.dispatch import COMPUTE_MOLECULE
from qcflow.cluster.task import TaskAttempt
from qcflow.engines import scf
from qcflow.engines.registry import make_engine
from qcflow.errors import CalculationError, InputError
from qcflow.properties.columns import build_result_columns
from qcflow.recipe import Recipe, Spectrum
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.workflow.molecule import compute_molecule

WATER_ATOMIC_NUMBERS = np.array([8, 1, 1])
WATER_POSITIONS = np.array([[0.0, 0.0, 0.0], [1.8, 0.1, 0.2], [-0.5, 1.9, 0.0]])
LARGE_SMILES = ["C" * 10, "C" * 11]
GPU_ENGINE_MODULES = ("qcflow.engines.gpu4pyscf_engine", "qcflow.engines.gpu_memory")
MB = 2**20


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch):
    if "gpu4pyscf" in sys.modules:
        pytest.skip("the real GPU4PySCF is loaded")
    monkeypatch.syspath_prepend(fake_workflow.FAKE_GPU_PATH)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    gpus.find_usable_gpus.cache_clear()
    yield
    gpus.find_usable_gpus.cache_clear()
    for name in list(sys.modules):
        if name.partition(".")[0] in ("cupy", "gpu4pyscf") or name in GPU_ENGINE_MODULES:
            del sys.modules[name]


def create_water_engine(device):
    return make_engine(WATER_ATOMIC_NUMBERS, Recipe(), Resources(device=device))


def test_gpu_engine_uses_cpu_engine_numerical_settings():
    cpu_engine = create_water_engine("cpu")
    gpu_engine = create_water_engine("gpu")
    assert (gpu_engine.name, gpu_engine.device) == ("gpu4pyscf", "gpu")
    neutral = cpu_engine.run_scf(WATER_POSITIONS)
    # As after a restart on another device, the gradient comes before any SCF.
    assert gpu_engine.compute_gradient(neutral) == pytest.approx(
        cpu_engine.compute_gradient(neutral), abs=3e-5
    )
    cation = cpu_engine.run_scf(WATER_POSITIONS, 1, guess=neutral.make_ion_guess(1, neutral.homo_index))
    assert gpu_engine.run_scf(WATER_POSITIONS, 1).energy == pytest.approx(cation.energy, abs=3e-6)
    assert gpu_engine.run_scf(WATER_POSITIONS * 1.02, guess=neutral).energy == pytest.approx(
        cpu_engine.run_scf(WATER_POSITIONS * 1.02).energy, abs=3e-6
    )
    actual, expected = (
        engine.compute_excitations(neutral, Spectrum()) for engine in (gpu_engine, cpu_engine)
    )
    assert actual.energies_ev[0] == pytest.approx(expected.energies_ev[0], abs=1e-3)
    assert actual.oscillator_strengths[0] == pytest.approx(expected.oscillator_strengths[0], abs=1e-4)


def test_record_started_on_cpu_is_completed_on_gpu(tmp_path):
    recipe = Recipe(carriers=["hole"])
    record_stores = {device: RecordStore(tmp_path / device, recipe.key, "O") for device in ("cpu", "gpu")}
    record = compute_molecule(record_stores["cpu"], recipe, Resources())
    expected = build_result_columns(record, recipe)["lambda_h_ev"]
    record_stores["gpu"].save_record(record.model_copy(update={"ions": {}}))
    record = compute_molecule(record_stores["gpu"], recipe, Resources(device="gpu"))
    assert [provenance.device for provenance in record.provenance] == ["cpu", "gpu"]
    assert build_result_columns(record, recipe)["lambda_h_ev"] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("charge", [0, 1])
def test_second_order_scf_fallback_runs_on_gpu(charge, monkeypatch):
    expected = create_water_engine("cpu").run_scf(WATER_POSITIONS, charge).energy
    iterate_scf = scf.iterate_scf
    monkeypatch.setattr(
        scf,
        "iterate_scf",
        lambda mf, guess, tolerance, max_cycles, level_shift=0.0: iterate_scf(mf, guess, tolerance, 2),
    )
    actual = create_water_engine("gpu").run_scf(WATER_POSITIONS, charge)
    assert actual.repairs[-1] == "second-order"
    assert actual.energy == pytest.approx(expected, abs=3e-6)


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        ("cudaErrorMemoryAllocation: out of memory", MemoryError),
        ("CUBLAS_STATUS_ALLOC_FAILED", MemoryError),
        ("cudaErrorIllegalAddress: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_failed_gpu_allocation_raises_memory_error(monkeypatch, message, expected_error):
    gpu_engine = create_water_engine("gpu")
    neutral = create_water_engine("cpu").run_scf(WATER_POSITIONS)
    monkeypatch.setattr("cupy.asarray", Mock(side_effect=RuntimeError(message)))
    for run_calculation in (
        lambda: gpu_engine.run_scf(WATER_POSITIONS),
        lambda: gpu_engine.compute_gradient(neutral),
    ):
        with pytest.raises(expected_error, match=message):
            run_calculation()
    if expected_error is MemoryError:
        with pytest.raises(MemoryError, match=message):
            gpu_engine.compute_excitations(neutral, Spectrum())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("CUDA_VISIBLE_DEVICES", "", "sees no device"), ("FAKE_GPU_ERROR_EH", "1e-3", "differs from the CPU")],
)
def test_unusable_gpu_raises_input_error(tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"no usable GPU.*{message}"):
        qcflow.run("O", tmp_path / "p", device="gpu")
    assert list(tmp_path.iterdir()) == []


def test_auto_device_reports_reason_for_cpu_fallback(tmp_path, monkeypatch, capsys):
    fake_workflow.patch_runner_in_process(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert list(qcflow.run(LARGE_SMILES, tmp_path / "p").status) == ["done", "done"]
    assert "Using the CPU, since there is no usable GPU" in capsys.readouterr().err


def test_auto_device_starts_worker_per_gpu_and_assigns_small_molecules_to_cpu(tmp_path, monkeypatch):
    start_local_cluster = local.start_local_cluster
    fake_workflow.patch_runner_in_process(monkeypatch)
    monkeypatch.setattr(local, "start_local_cluster", start_local_cluster)
    fake_workflow.set_faults(
        monkeypatch, {f"{smiles} neutral": "wait for another GPU" for smiles in LARGE_SMILES}
    )
    qcflow.run([*LARGE_SMILES, "O"], tmp_path / "p", quiet=True)
    gpu_id_by_smiles = {
        placement["smiles"]: placement["gpu"] for placement in fake_workflow.list_placements(tmp_path / "p")
    }
    assert gpu_id_by_smiles.pop("O") is None
    assert sorted(gpu_id_by_smiles.values()) == ["2", "3"]
    with pytest.raises(InputError, match="one GPU per worker"):
        qcflow.run("O", tmp_path / "p", device="gpu", workers=3)


def test_budget_limits_small_and_large_allocations_and_batch_sizes():
    import cupy
    from gpu4pyscf.lib.cupy_helper import get_avail_mem

    from qcflow.engines.gpu_memory import set_device_memory_budget

    set_device_memory_budget(1000)
    allocate_block = cupy.cuda.get_allocator()
    blocks = [allocate_block(size_mb * MB) for size_mb in (600, 90, 90)]
    assert get_avail_mem() == get_avail_mem(exclude_memory_pool=True) == 220 * MB
    with pytest.raises(MemoryError):
        allocate_block(221 * MB)
    blocks.append(allocate_block(200 * MB))
    with pytest.raises(MemoryError):
        allocate_block(21 * MB)
    with pytest.raises(MemoryError, match="are free"):
        get_avail_mem()
    blocks.clear()
    allocate_block(1000 * MB)  # requires that both pools free their cached blocks
    assert get_avail_mem(exclude_memory_pool=True) == 1000 * MB
    other_process_block = cupy.cuda.Memory(cupy.cuda.DEVICE_BYTES - 300 * MB)
    assert get_avail_mem() == 300 * MB
    del other_process_block
    set_device_memory_budget(None)
    cupy.cuda.get_allocator()(2000 * MB)
    assert get_avail_mem() == cupy.cuda.DEVICE_BYTES


def test_attempt_over_budget_stores_no_failure_and_keeps_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_GRADIENT_MB", "2000")
    recipe = Recipe(carriers=["hole"], relaxation={"curvature": "none"})
    record_store = RecordStore(tmp_path, recipe.key, "F")
    resources = Resources(device="gpu", device_memory_mb=1000)
    with pytest.raises(CalculationError) as error_info:
        TaskAttempt(COMPUTE_MOLECULE, record_store, recipe, resources, 60)()
    assert error_info.value.cause == "memory"
    assert record_store.load_record() is None
    assert "initial_positions" in record_store.load_checkpoint()
    monkeypatch.setattr("qcflow.workflow.molecule.embed_molecule", None)  # a restart would call it
    record = TaskAttempt(COMPUTE_MOLECULE, record_store, recipe, Resources(device="gpu"), 60)().record
    assert record.failures == {}
    assert list(record.ions) == ["hole"]


@pytest.mark.parametrize(("compute_mode", "expected_memory_mb"), [("0", 40_000), ("3", 0)])
def test_only_gpu_in_default_compute_mode_is_shareable(monkeypatch, compute_mode, expected_memory_mb):
    run_probe = gpus._run_probe
    monkeypatch.setattr(
        gpus, "_run_probe", lambda name, *arguments: run_probe(name, *arguments) if name == "CUDA" else ""
    )
    monkeypatch.setenv("FAKE_GPU_COMPUTE_MODE", compute_mode)
    assert gpus.find_usable_gpus() == [gpus.Gpu(gpu_id, "FakeGPU", expected_memory_mb) for gpu_id in "23"]
