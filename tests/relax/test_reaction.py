import pytest
from dft import NO_CURVATURE_CHECK, compute_test_record

from qcflow.errors import CalculationError
from qcflow.relax.reaction import MAX_REACTED_STEPS, ReactionMonitor

INTACT = "intact"
BROKEN = "broken"


def reject_broken_geometry(geometry):
    if geometry == BROKEN:
        raise CalculationError("reacted", "a bond broke")


def run_monitor(geometries, error=None):
    with ReactionMonitor(reject_broken_geometry) as monitor:
        for geometry in geometries:
            monitor.observe_step(geometry)
        if error:
            raise error
    return "converged"


def test_transient_overshoot_is_not_reported_as_reaction():
    assert run_monitor([*[BROKEN] * (MAX_REACTED_STEPS - 1), INTACT] * 2) == "converged"


@pytest.mark.parametrize(
    ("geometries", "error", "expected_cause"),
    [
        ([INTACT, BROKEN], None, "reacted"),
        ([INTACT, BROKEN], CalculationError("scf", ""), "reacted"),
        ([BROKEN, INTACT], CalculationError("scf", ""), "scf"),
        ([*[BROKEN] * MAX_REACTED_STEPS, INTACT], None, "reacted"),
    ],
)
def test_last_geometry_determines_failure_cause(geometries, error, expected_cause):
    with pytest.raises(CalculationError) as exc_info:
        run_monitor(geometries, error)
    assert exc_info.value.cause == expected_cause


def test_memory_error_is_not_reported_as_reaction():
    with pytest.raises(MemoryError):
        run_monitor([BROKEN], MemoryError())


def test_glyoxal_cation_is_flagged_as_stretched_without_reacting(tmp_path):
    _, columns = compute_test_record("O=CC=O", tmp_path, carriers=["hole"], **NO_CURVATURE_CHECK)
    assert (columns["status"], columns["flags"]) == ("done", "bond_stretched_h")
    assert columns["lambda_h_ev"] == pytest.approx(1.2455, abs=0.003)  # unmodified PySCF, tightly converged
