"""Early termination of the search for a lower neutral minimum."""

from types import SimpleNamespace

import numpy as np
import pytest

from qcflow.molecules.embed import embed_molecule
from qcflow.recipe import Structure
from qcflow.record import State
from qcflow.relax.checkpoint import Checkpoint
from qcflow.units import BOHR_ANGSTROM
from qcflow.workflow import lower_neutral

FINAL_ENERGY_EH = -100.01


def build_positions(ring_twist_deg, hydroxyl_twist_deg=0):
    """Return a geometry of 2-hydroxy-p-terphenyl, in Å, with one ring and the OH group rotated."""
    atoms = embed_molecule("Oc1ccccc1-c1ccc(cc1)-c1ccccc1", Structure(conformers=1))
    distances = atoms.get_all_distances()
    hydrogen_index = next(index for index in np.argsort(distances[0]) if atoms.numbers[index] == 1)
    atoms.rotate_dihedral(2, 1, 0, hydrogen_index, hydroxyl_twist_deg, indices=[hydrogen_index])
    ring_indices = np.flatnonzero(distances[:, 13:19].min(axis=1) < 1.2)
    atoms.rotate_dihedral(9, 10, 13, 14, ring_twist_deg, indices=ring_indices)
    return atoms.positions


@pytest.fixture(scope="module")
def geometries():
    minimum = build_positions(0)
    return {
        "minimum": minimum,
        "mirror image": -minimum,
        "twisted": build_positions(60),
        "rotated hydroxyl": build_positions(0, 35),
    }


@pytest.mark.parametrize(
    ("visited_name", "lowest_mode_cm", "initial_energy_eh", "expected_energy_eh"),
    [
        ("minimum", 30.0, -99.99, None),
        ("mirror image", 30.0, -99.99, None),
        ("twisted", 30.0, -99.99, FINAL_ENERGY_EH),
        ("rotated hydroxyl", 30.0, -99.99, FINAL_ENERGY_EH),
        ("minimum", -15.0, -99.99, FINAL_ENERGY_EH),
        ("minimum", None, -99.99, FINAL_ENERGY_EH),
        ("minimum", 30.0, -100.001, FINAL_ENERGY_EH),
    ],
)
def test_search_stops_only_at_verified_neutral_minimum(
    monkeypatch, geometries, visited_name, lowest_mode_cm, initial_energy_eh, expected_energy_eh
):
    def relax_through_geometry(context, positions, checkpoint, step_callback):
        step_callback(geometries[visited_name] / BOHR_ANGSTROM)
        return SimpleNamespace(scf_result=SimpleNamespace(energy=FINAL_ENERGY_EH))

    monkeypatch.setattr(lower_neutral, "relax_neutral", relax_through_geometry)
    monkeypatch.setattr(lower_neutral, "_is_same_basin", lambda *_: False)
    neutral = SimpleNamespace(
        positions_angstrom=geometries["minimum"], state=State(energy_eh=-100), lowest_mode_cm=lowest_mode_cm
    )
    ion = SimpleNamespace(
        positions_angstrom=geometries["twisted"],
        neutral=State(energy_eh=initial_energy_eh),
        ground_energy_eh=None,
    )
    context = SimpleNamespace(engine=SimpleNamespace(atomic_numbers=None))
    assert lower_neutral.find_lower_neutral_energy(context, neutral, ion, Checkpoint()) == expected_energy_eh
