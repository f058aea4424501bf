import ctypes
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule
from tblite import _libtblite
from tblite.interface import Calculator
from threadpoolctl import ThreadpoolController, threadpool_limits

from qcflow.engines import xtb_blas
from qcflow.engines.xtb import _BOLTZMANN_EH_PER_K, XtbCalculator
from qcflow.units import BOHR_ANGSTROM

EXTENSION_PATH = Path(_libtblite.__file__).resolve()
THIOPHENE = molecule("C4H4S")
# Distorted, because the SCF of the symmetric cation amplifies rounding errors.
POSITIONS = THIOPHENE.positions / BOHR_ANGSTROM + np.random.default_rng(0).normal(scale=0.01, size=(9, 3))

pytestmark = pytest.mark.skipif(
    not list(EXTENSION_PATH.parents[1].glob("tblite.libs/libblas-*")),
    reason="tblite does not bundle the reference BLAS",
)


@pytest.fixture
def reference_slots():
    """tblite's GOT entries by routine name, bound to the reference libraries as after import."""
    regions = [region for region in xtb_blas._read_memory_regions() if region.path == str(EXTENSION_PATH)]
    offsets = xtb_blas._read_jump_slot_offsets(EXTENSION_PATH)
    slots = {
        name: ctypes.c_uint64.from_address(regions[0].addresses.start + offsets[f"{name}_"])
        for name in xtb_blas._ROUTINE_NAMES
        if f"{name}_" in offsets
    }
    extension = ctypes.CDLL(str(EXTENSION_PATH))
    for name, slot in slots.items():
        slot.value = ctypes.cast(extension[f"{name}_"], ctypes.c_void_p).value
    xtb_blas._redirect_tblite_blas.cache_clear()
    yield slots
    xtb_blas._redirect_tblite_blas.cache_clear()


def get_addresses(slots):
    return {name: slot.value for name, slot in slots.items()}


def get_thread_counts():
    return {pool["filepath"]: pool["num_threads"] for pool in ThreadpoolController().info()}


@pytest.mark.parametrize("charge", [0, 1])
def test_calculator_uses_scipy_routines_with_unchanged_results(reference_slots, charge):
    reference_calculator = Calculator("GFN2-xTB", THIOPHENE.numbers, POSITIONS, charge, charge)
    reference_calculator.set("verbosity", 0)
    reference_calculator.set("accuracy", 0.3)
    reference_calculator.set("temperature", 300 * _BOLTZMANN_EH_PER_K)
    expected = reference_calculator.singlepoint()
    energy, gradient = XtbCalculator(THIOPHENE.numbers, charge).compute_energy_and_gradient(POSITIONS)
    assert {"dgemm", "dsyevd"} <= reference_slots.keys()
    assert get_addresses(reference_slots) == {
        name: xtb_blas._get_scipy_routine_address(name) for name in reference_slots
    }
    assert energy == pytest.approx(expected["energy"], abs=1e-10)
    np.testing.assert_allclose(gradient, expected["gradient"], atol=1e-10)


def test_redirection_exports_no_symbol(reference_slots):
    assert xtb_blas.redirect_reference_blas(EXTENSION_PATH) == list(reference_slots)
    assert not hasattr(ctypes.CDLL(None), "dgemm_")


def test_routine_outside_reference_library_is_not_rebound(reference_slots):
    reference_slots["dgemm"].value = xtb_blas._get_scipy_routine_address("dgemm")
    assert xtb_blas.redirect_reference_blas(EXTENSION_PATH) == list(reference_slots)[1:]


@pytest.mark.parametrize(
    ("original_text", "replacement_text"),
    [(".libs/", "/lib/"), ("libblas-", "libblas64-"), (" rw-p ", " r--p ")],
    ids=["system_library", "ilp64", "read_only_got"],
)
def test_unsupported_build_keeps_its_blas(
    reference_slots, monkeypatch, tmp_path, original_text, replacement_text
):
    memory_map_path = tmp_path / "maps"
    memory_map_path.write_text(xtb_blas._MEMORY_MAP_PATH.read_text().replace(original_text, replacement_text))
    monkeypatch.setattr(xtb_blas, "_MEMORY_MAP_PATH", memory_map_path)
    expected_address = reference_slots["dgemm"].value
    assert "dgemm" not in xtb_blas.redirect_reference_blas(EXTENSION_PATH)
    assert reference_slots["dgemm"].value == expected_address


def test_calculator_runs_without_memory_map(reference_slots, monkeypatch, tmp_path):
    monkeypatch.setattr(xtb_blas, "_MEMORY_MAP_PATH", tmp_path / "missing")
    expected_addresses = get_addresses(reference_slots)
    assert XtbCalculator(THIOPHENE.numbers).compute_energy_and_gradient(POSITIONS)[0] < 0
    assert get_addresses(reference_slots) == expected_addresses


@pytest.mark.parametrize("byte_count", [0, 100, EXTENSION_PATH.stat().st_size])
def test_truncated_or_unloaded_library_is_ignored(tmp_path, byte_count):
    library_path = Path(shutil.copy(EXTENSION_PATH, tmp_path))
    os.truncate(library_path, byte_count)
    assert xtb_blas.redirect_reference_blas(library_path) == []


def test_blas_runs_on_one_thread_and_limit_is_restored(reference_slots):
    with threadpool_limits(2):
        expected_counts = get_thread_counts()
        with xtb_blas.use_optimized_blas():
            thread_counts = get_thread_counts()
        assert get_thread_counts() == expected_counts
    assert {count for path, count in thread_counts.items() if "scipy.libs/libscipy_openblas" in path} == {1}
    assert {count for path, count in thread_counts.items() if "libgomp" in path} == {2}
