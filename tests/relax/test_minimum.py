from types import SimpleNamespace

import numpy as np
import pytest
from dft import compute_test_record

from qcflow.errors import CalculationError
from qcflow.recipe import Recipe
from qcflow.relax import minimum
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.curvature import CurvatureResult
from qcflow.relax.optimizer import StationaryPoint

REACTS = None  # in place of a final energy: the relaxation raises a reaction error


def make_stationary_point(energy):
    return StationaryPoint(
        SimpleNamespace(energy=energy, charge=0, positions=np.zeros(3)), np.zeros(3), 1, "guided", ()
    )


@pytest.fixture
def fake_descent(monkeypatch):
    """A function that runs `verify_minimum` on a fake surface, starting at energy 0.

    `saddles` maps the energy of each saddle point to the energies that its imaginary modes lead to.
    """

    def run_descent(saddles, checkpoint=None, breaks_mirror=True):
        def find_fake_lowest_mode(engine, stationary_point, checkpoint):
            energy = stationary_point.scf_result.energy
            if "energy" not in checkpoint:
                checkpoint.write_entries(energy=energy)
            assert checkpoint["energy"] == energy
            final_energies = saddles.get(energy, [0.0])
            return CurvatureResult(
                -300.0 if energy in saddles else 100.0, final_energies[0], final_energies[1:], None
            )

        def relax_fake_geometry(engine, final_energy, *_, **__):
            if final_energy is REACTS:
                raise CalculationError("reacted", "a bond broke")
            return make_stationary_point(final_energy)

        monkeypatch.setattr(minimum, "find_lowest_mode", find_fake_lowest_mode)
        monkeypatch.setattr(minimum, "_scale_displacement", lambda engine, saddle, final_energy: final_energy)
        monkeypatch.setattr(minimum, "_breaks_mirror", lambda saddle, final_energy: breaks_mirror)
        monkeypatch.setattr(
            minimum, "_displace_along_mode", lambda engine, saddle, final_energy, checkpoint: final_energy
        )
        monkeypatch.setattr(minimum, "relax_geometry", relax_fake_geometry)
        saddle_point = make_stationary_point(0.0)
        return minimum.verify_minimum(
            None, saddle_point, saddle_point.scf_result, Recipe(), checkpoint or Checkpoint(), lambda _: None
        )

    return run_descent


@pytest.mark.parametrize(
    ("saddles", "expected_energies"),
    [
        ({0: [-2, -1]}, [0, -2]),
        ({0: [-1, -3, -2]}, [0, -3]),
        ({0: [-1, REACTS, -2]}, [0, -2]),
        ({0: [-1, -1 - 1e-7]}, [0, -1]),  # a difference at rounding level is ignored
        ({0: [-1, -2], -1: [-3]}, [0, -1, -3]),
        ({0: [-1, -2], -2: [-3]}, [0, -2, -3]),
        ({0: [-1, -2], -2: [REACTS]}, [0, -1]),
    ],
)
def test_lowest_minimum_is_selected(fake_descent, saddles, expected_energies):
    result = fake_descent(saddles)
    assert [*result.saddle_energies, result.stationary_point.scf_result.energy] == expected_energies
    assert (result.neutral_state, result.step_count) == (
        result.stationary_point.scf_result,
        len(expected_energies),
    )
    assert not result.curvature.is_unstable


def test_mirror_preserving_mode_is_followed_in_both_directions(fake_descent):
    assert fake_descent({0: [1]}, breaks_mirror=False).stationary_point.scf_result.energy == -1


def test_other_minima_are_restored_from_checkpoint(fake_descent):
    checkpoint = Checkpoint()
    for _ in range(2):
        result = fake_descent({0: [-1, -3, -2.999]}, checkpoint)
        assert sorted(endpoint.energy for endpoint in result.other_endpoints) == [-2.999, -1]


def test_higher_saddle_point_is_not_listed_as_other_minimum(fake_descent):
    assert fake_descent({0: [-3, -2.999], -2.999: [-3]}).other_endpoints == []


def test_reaction_along_lowest_mode_raises(fake_descent):
    with pytest.raises(CalculationError, match="a bond broke"):
        fake_descent({0: [REACTS, -1]})


def test_shallow_saddle_point_is_returned_as_unstable(fake_descent):
    result = fake_descent({0: [-1e-7]})
    assert result.stationary_point.scf_result.energy == 0
    assert result.saddle_energies == []
    assert result.curvature.is_unstable is True


def test_exceeding_restart_limit_raises(fake_descent):
    with pytest.raises(CalculationError, match="after 5 restarts"):
        fake_descent({-n: [-n - 1] for n in range(6)})
    assert fake_descent({-n: [-n - 1] for n in range(5)}).stationary_point.scf_result.energy == -5


def test_discarded_displacement_is_skipped_on_resume(fake_descent):
    checkpoint = Checkpoint()
    fake_descent({0: [-1, REACTS]}, checkpoint)
    assert fake_descent({0: [-1, -2]}, checkpoint).stationary_point.scf_result.energy == -1


@pytest.mark.slow
def test_anion_follows_second_mode_to_lower_minimum(tmp_path):
    ion = compute_test_record("Cc1cscc1O", tmp_path, "lambda-electron")[0].ions["electron"]
    # The lowest mode ends 0.0075 Eh below the saddle point.
    assert ion.saddle_energies_eh[0] - ion.state.energy_eh > 0.008
