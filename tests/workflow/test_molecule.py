from itertools import count

import pytest
from dft import NO_CURVATURE_CHECK, compute_test_record
from rdkit import Chem
from rdkit.Chem import Crippen

from qcflow.engines.base import Engine
from qcflow.recipe import Recipe
from qcflow.store.records import RecordStore


@pytest.mark.parametrize(("limits", "cause"), [({"scf_cycles": 2}, "scf"), ({"steps": 2}, "optimisation")])
def test_unconverged_calculation_leaves_columns_empty(tmp_path, limits, cause):
    record, columns = compute_test_record("C=O", tmp_path, limits=limits)
    assert (columns["status"], record.failures["neutral"].cause) == ("failed", cause)
    assert columns["lambda_h_ev"] is columns["lambda_e_ev"] is columns["homo_ev"] is None


def test_dissociating_anion_fails_without_affecting_other_parts(tmp_path):
    _, columns = compute_test_record("ClCF", tmp_path, **NO_CURVATURE_CHECK)
    assert (columns["status"], columns["lambda_e_ev"]) == ("partial", None)
    assert "reacted_e" in columns["flags"]
    assert "broke" in columns["error"]
    assert columns["lambda_h_ev"] > 0
    assert columns["homo_ev"] < 0
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".json"]


def test_extended_recipe_computes_only_missing_parts(tmp_path):
    hole_record, _ = compute_test_record("C=S", tmp_path, "lambda-hole")
    lambda_record, _ = compute_test_record("C=S", tmp_path, "lambda")
    acceptor_record, columns = compute_test_record("C=S", tmp_path, "acceptor")
    assert (acceptor_record.neutral, acceptor_record.ions["hole"]) == (
        hole_record.neutral,
        hole_record.ions["hole"],
    )
    assert acceptor_record.ions == lambda_record.ions
    assert [entry.gradients > 0 for entry in acceptor_record.provenance] == [True, True, False]
    assert acceptor_record.provenance[0].method["functions"] == "spherical"
    assert columns["status"] == "done"
    assert columns["s1_ev"] == pytest.approx(2.2, abs=0.2)  # a dark n→π* state
    assert columns["sum_f"] < 1e-4
    carbon_weight, sulfur_weight, *hydrogen_weights = map(float, columns["lumo_weights"].split())
    assert carbon_weight > sulfur_weight > 0.3
    assert hydrogen_weights == [0, 0]
    assert compute_test_record("C=S", tmp_path, "acceptor")[0] == acceptor_record


def test_trimmed_molecule_is_flagged_and_has_untrimmed_logp(tmp_path):
    settings = {"structure": {"trim_side_chains": True}, "carriers": ["hole"], **NO_CURVATURE_CHECK}
    record, columns = compute_test_record("CCCCCCC#N", tmp_path, **settings)
    assert (columns["computed_smiles"], len(record.symbols)) == ("CC#N", 6)
    assert "trimmed" in columns["flags"]
    assert columns["logp"] == pytest.approx(Crippen.MolLogP(Chem.MolFromSmiles("CCCCCCC#N")))


def test_triplet_ground_state_is_flagged_and_spectrum_fails(tmp_path):
    _, columns = compute_test_record(
        "O=O", tmp_path, carriers=["hole"], spectrum={"tda": True}, **NO_CURVATURE_CHECK
    )
    assert (columns["status"], columns["s1_ev"], columns["flags"]) == (
        "partial",
        None,
        "triplet_below_singlet",
    )
    assert "the lowest root is -0.54" in columns["error"]


def test_lower_triplet_is_flagged_despite_large_xtb_gap(tmp_path):
    _, columns = compute_test_record("[C-]#[C+]", tmp_path, carriers=["electron"], **NO_CURVATURE_CHECK)
    assert "triplet_below_singlet" in columns["flags"]


def test_retry_after_memory_error_resumes_from_checkpoint(tmp_path, monkeypatch):
    settings = {"carriers": ["hole"], **NO_CURVATURE_CHECK}
    expected_record, expected = compute_test_record("O", tmp_path / "reference", **settings)
    compute_gradient = Engine.compute_gradient
    call_counter = count(1)

    def inject_memory_error(engine, scf_result):
        if next(call_counter) == expected_record.neutral.steps + 3:
            raise MemoryError
        return compute_gradient(engine, scf_result)

    monkeypatch.setattr(Engine, "compute_gradient", inject_memory_error)
    record, columns = compute_test_record("O", tmp_path / "retried", **settings)
    assert (columns["status"], record.failures["hole"].cause) == ("partial", "memory")

    record_store = RecordStore(tmp_path / "retried", Recipe(**settings).key, "O")
    record_store.save_record(record.model_copy(update={"failures": {}}))
    record, columns = compute_test_record("O", tmp_path / "retried", **settings)
    assert columns == pytest.approx(expected, abs=1e-6)
    assert record.provenance[-1].gradients == expected_record.ions["hole"].steps - 2


def test_ion_added_later_uses_recomputed_neutral_energy(tmp_path):
    expected = compute_test_record("O", tmp_path / "reference", carriers=["hole"], **NO_CURVATURE_CHECK)[1]
    record, _ = compute_test_record(
        "O", tmp_path / "extended", carriers=["electron"], limits={"steps": 6}, **NO_CURVATURE_CHECK
    )
    record.neutral.state.energy_eh += 1e-3
    record_store = RecordStore(tmp_path / "extended", record.recipe_key, "O")
    record_store.save_record(record)
    record_store.clear_checkpoint()
    columns = compute_test_record("O", tmp_path / "extended", carriers=["hole"], **NO_CURVATURE_CHECK)[1]
    for column in ("lambda_h_ev", "ip_adiabatic_ev"):
        assert columns[column] == pytest.approx(expected[column], abs=5e-4)


def test_linear_molecule_has_3n_minus_5_real_frequencies(tmp_path):
    record, columns = compute_test_record(
        "C#C", tmp_path, carriers=["hole"], relaxation={"curvature": "frequencies"}
    )
    assert (columns["status"], columns["flags"]) == ("done", "")
    assert len(record.neutral.frequencies_cm) == 3 * 4 - 5
    assert min(record.neutral.frequencies_cm) > 500


@pytest.mark.parametrize(("functional", "engine_name"), [("cam-b3lyp", "tuned"), ("m06-2x", "pyscf")])
def test_functional_selects_recorded_engine(tmp_path, functional, engine_name):
    record, columns = compute_test_record(
        "O", tmp_path, method={"functional": functional}, carriers=["hole"], **NO_CURVATURE_CHECK
    )
    assert (columns["status"], record.provenance[0].engine) == ("done", engine_name)
    assert columns["homo_ev"] < -8.5  # B3LYP gives -7.2 eV


@pytest.mark.slow
def test_cation_state_change_is_flagged(tmp_path):
    _, columns = compute_test_record("Fc1cscc1F", tmp_path, "lambda-hole")
    assert "state_changed_h" in columns["flags"]
    assert min(columns["lambda_h_ion_ev"], columns["lambda_h_neutral_ev"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("smiles", ["c1ccccc1", "c1cnccn1", "c1ccnnc1"])
def test_close_frontier_orbitals_give_positive_relaxation_energies(tmp_path, smiles):
    _, columns = compute_test_record(smiles, tmp_path)
    assert (
        min(columns[f"lambda_{carrier}_{surface}_ev"] for carrier in "he" for surface in ("ion", "neutral"))
        > 0.05
    )
