"""The DFT steps of the four-point scheme."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rdkit import Chem

from qcflow.engines.base import Engine
from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.internal_coordinates import compute_max_torsion_change
from qcflow.geometry.symmetry import compute_rmsd, find_mirror_plane, get_standard_orientation
from qcflow.molecules.bonds import assign_stereo_from_positions, describe_structure_change
from qcflow.molecules.rotors import Rotor, flip_rotors, screen_rotors
from qcflow.recipe import CARRIER_CHARGES, Carrier, Recipe
from qcflow.record import SAME_STATE_OVERLAP, SIMILAR_ENERGY_EV, Ion, Neutral, OtherMinimum, State
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.minimum import INITIAL_SCF_TOLERANCE, VerifiedMinimum, relax_with_recipe, verify_minimum
from qcflow.relax.optimizer import StationaryPoint, relax_geometry
from qcflow.relax.reaction import StepCallback
from qcflow.relax.states import (
    ENERGY_SCF_TOLERANCE,
    compute_carrier_orbital,
    compute_triplet_energy,
    find_lowest_state,
    find_other_component,
    select_lower_projected_state,
)
from qcflow.relax.surrogate import GradientHistory
from qcflow.units import BOHR_ANGSTROM, DIPOLE_DEBYE, HARTREE_EV

_MAX_ROTOR_SETS = 4
_MIN_ENERGY_DECREASE_EH = 2.5e-5


@dataclass(frozen=True)
class CalculationContext:
    """The inputs that all parts of one molecule share.

    Attributes
    ----------
    mol : rdkit.Chem.Mol
        The molecule of `Record.computed_smiles`, with explicit hydrogens, in the atom order of all arrays.
    engine : Engine
        The DFT engine for this molecule and `recipe.method`.
    recipe : Recipe
        The recipe that is being computed.
    """

    mol: Chem.Mol
    engine: Engine
    recipe: Recipe


@dataclass(frozen=True)
class NeutralReference:
    """The SCF result at the neutral minimum, from which the other parts start.

    Attributes
    ----------
    scf_result : ScfResult
        The converged closed-shell state, with energies in Eh and positions of shape (natm, 3) in bohr.
    gradient_histories : tuple of ndarray, each of shape (point count, 2, natm, 3)
        Positions in bohr, and the DFT gradient minus the xTB gradient in Eh/bohr, from the relaxation of the
        neutral. They initialise the surrogate of an ion, and may be empty.
    is_recomputed : bool
        Whether `scf_result` was recomputed from a stored record. Its energy can then differ from the stored
        one, and is the one to use in energy differences.
    """

    scf_result: ScfResult
    gradient_histories: tuple[GradientHistory, ...]
    is_recomputed: bool = False

    def save_to_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self.gradient_histories:
            checkpoint.write_entries(self.scf_result, gradient_history=self.gradient_histories[-1])
        else:
            checkpoint.write_entries(self.scf_result)

    @classmethod
    def load_or_recompute(
        cls, engine: Engine, neutral: Neutral, checkpoint: Checkpoint
    ) -> "NeutralReference":
        """Load the reference from `checkpoint`, or rerun the SCF when a finished record is extended."""
        positions = np.array(neutral.positions_angstrom) / BOHR_ANGSTROM
        scf_result = checkpoint.load_scf_result()
        if scf_result is not None and np.allclose(scf_result.positions, positions, rtol=0, atol=1e-9):
            return cls(
                scf_result, (checkpoint["gradient_history"],) if "gradient_history" in checkpoint else ()
            )
        mirror = find_mirror_plane(engine.atomic_numbers, positions)
        return cls(engine.run_scf(positions, mirror=mirror), gradient_histories=(), is_recomputed=True)


def optimize_neutral(
    context: CalculationContext, initial_positions: np.ndarray, checkpoint: Checkpoint
) -> tuple[Neutral, NeutralReference]:
    """Find the neutral minimum of the lowest rotamer, from `initial_positions` [atom, 3] in bohr."""
    engine = context.engine
    step_callback = _create_reaction_check(context.mol)
    stationary_point = _relax_lowest_rotamer(context, initial_positions, checkpoint)
    earlier_step_count = 0
    # DFT may planarise a geometry that is bent in xTB. The mirror plane is then made exact, so that numerical
    # noise does not determine the geometries of the ions.
    mirror = get_standard_orientation(engine.atomic_numbers, stationary_point.scf_result.positions)[1]
    if mirror and mirror != stationary_point.scf_result.mirror:
        earlier_step_count = stationary_point.step_count
        stationary_point = relax_neutral(
            context, stationary_point.scf_result.positions, checkpoint.get_section("symmetrized")
        )
    minimum = verify_minimum(
        engine,
        stationary_point,
        stationary_point.scf_result,
        context.recipe,
        checkpoint.get_section("verification"),
        step_callback,
    )
    minimum.step_count += earlier_step_count

    scf_result = minimum.stationary_point.scf_result
    mo_energy = scf_result.mo_energy[0].tolist()
    homo_index = scf_result.homo_index
    neutral = Neutral(
        **_build_minimum_fields(minimum),
        frontier_orbitals_eh=[
            mo_energy[index] if 0 <= index < len(mo_energy) else None
            for index in range(homo_index - 1, homo_index + 3)
        ],
        lumo_weights=engine.compute_atom_weights(scf_result, homo_index + 1).round(5).tolist(),
        dipole_debye=float(np.linalg.norm(engine.compute_dipole(scf_result))) * DIPOLE_DEBYE,
        triplet_energy_eh=compute_triplet_energy(engine, scf_result),
    )
    return neutral, NeutralReference(scf_result, minimum.stationary_point.gradient_histories[-1:])


def optimize_ion(
    context: CalculationContext, reference: NeutralReference, carrier: Carrier, checkpoint: Checkpoint
) -> Ion:
    """Find the minimum of the ion of `carrier` from the neutral minimum, with its four-point energies."""
    engine = context.engine
    neutral_state = reference.scf_result
    step_callback = _create_reaction_check(
        assign_stereo_from_positions(context.mol, neutral_state.positions * BOHR_ANGSTROM)
    )
    vertical_state = checkpoint.load_or_compute(
        "vertical_state", lambda: find_lowest_state(engine, neutral_state, CARRIER_CHARGES[carrier])
    )
    stationary_point = _relax_ion(context, reference, vertical_state, checkpoint, step_callback)
    minimum = verify_minimum(
        engine,
        stationary_point,
        neutral_state,
        context.recipe,
        checkpoint.get_section("verification"),
        step_callback,
    )
    relaxed_orbital = compute_carrier_orbital(engine, minimum.stationary_point.scf_result)
    if (
        minimum.saddle_energies
        or abs(compute_carrier_orbital(engine, vertical_state) @ relaxed_orbital) < SAME_STATE_OVERLAP
    ):
        # The relaxation can reveal a state, often of broken symmetry, that is also the lowest vertical state.
        vertical_state = select_lower_projected_state(
            engine, vertical_state, minimum.stationary_point.scf_result
        )
    neutral_positions = neutral_state.positions
    ion_positions = minimum.stationary_point.scf_result.positions
    is_heavy_atom = engine.atomic_numbers > 1
    rmsd_bohr = (
        compute_rmsd(neutral_positions[is_heavy_atom], ion_positions[is_heavy_atom])
        if is_heavy_atom.any()
        else 0.0
    )
    return Ion(
        **_build_minimum_fields(minimum),
        vertical=_build_state(vertical_state),
        neutral=_build_state(minimum.neutral_state),
        ground_energy_eh=neutral_state.energy if reference.is_recomputed else None,
        other_minima=_compute_other_minima(engine, minimum),
        orbital_overlap=abs(compute_carrier_orbital(engine, vertical_state) @ relaxed_orbital),
        rmsd_angstrom=rmsd_bohr * BOHR_ANGSTROM,
        largest_twist_deg=np.degrees(
            compute_max_torsion_change(engine.atomic_numbers, neutral_positions, ion_positions)
        ),
    )


def _relax_ion(
    context: CalculationContext,
    reference: NeutralReference,
    vertical_state: ScfResult,
    checkpoint: Checkpoint,
    step_callback: StepCallback,
) -> StationaryPoint:
    """Relax `vertical_state` and any other Jahn-Teller component, and return the lower stationary point."""

    def relax_state(initial_state: ScfResult, section_name: str) -> StationaryPoint:
        return relax_with_recipe(
            context.engine,
            initial_state,
            context.recipe,
            checkpoint.get_section(section_name),
            reference.gradient_histories,
            step_callback,
        )

    stationary_point = relax_state(vertical_state, "relax")
    if component := find_other_component(context.engine, reference.scf_result, vertical_state):
        with suppress(CalculationError):
            other_point = relax_state(component, "other_component")
            if other_point.scf_result.energy < stationary_point.scf_result.energy - _MIN_ENERGY_DECREASE_EH:
                return other_point
    return stationary_point


def _compute_other_minima(engine: Engine, minimum: VerifiedMinimum) -> list[OtherMinimum]:
    max_energy = minimum.stationary_point.scf_result.energy + SIMILAR_ENERGY_EV / HARTREE_EV
    other_minima = []
    for energy, positions in minimum.other_endpoints:
        if energy < max_energy:
            with suppress(CalculationError):
                neutral_state = engine.run_scf(positions, tolerance=ENERGY_SCF_TOLERANCE)
                other_minima.append(OtherMinimum(energy_eh=energy, neutral_energy_eh=neutral_state.energy))
    return other_minima


def _relax_lowest_rotamer(
    context: CalculationContext, initial_positions: np.ndarray, checkpoint: Checkpoint
) -> StationaryPoint:
    rotor_sets: list[list[Rotor]] = []
    if context.recipe.structure.conformers > 1:
        initial_positions, rotor_sets = screen_rotors(context.mol, initial_positions)
    best_point = relax_neutral(context, initial_positions, checkpoint.get_section("initial_rotamer"))
    for rotors in rotor_sets[:_MAX_ROTOR_SETS]:
        flipped_positions = flip_rotors(best_point.scf_result.positions, rotors)
        with suppress(CalculationError):
            rotamer_point = relax_neutral(
                context,
                flipped_positions,
                checkpoint.get_section(f"rotor{rotors[0].central_atom}"),
                best_point.gradient_histories[-1:],
            )
            if rotamer_point.scf_result.energy < best_point.scf_result.energy - _MIN_ENERGY_DECREASE_EH:
                best_point = replace(
                    rotamer_point,
                    gradient_histories=rotamer_point.gradient_histories[-1:]
                    if rotamer_point.optimiser == "guided"
                    else (),
                )
    return best_point


def relax_neutral(
    context: CalculationContext,
    initial_positions: np.ndarray,
    checkpoint: Checkpoint,
    gradient_histories: tuple[GradientHistory, ...] = (),
    step_callback: StepCallback = lambda positions: None,
) -> StationaryPoint:
    """Relax the neutral. `step_callback` receives each accepted geometry that has not reacted."""
    check_structure = _create_reaction_check(context.mol)

    def observe_step(positions: np.ndarray) -> None:
        check_structure(positions)
        step_callback(positions)

    positions, mirror = get_standard_orientation(context.engine.atomic_numbers, initial_positions)
    # If the checkpoint holds a step, `relax_geometry` resumes from it and needs no initial SCF.
    initial_state = checkpoint.load_scf_result() or context.engine.run_scf(
        positions, mirror=mirror, tolerance=INITIAL_SCF_TOLERANCE
    )
    return relax_geometry(
        context.engine,
        initial_state,
        context.recipe.limits.steps,
        checkpoint,
        gradient_histories=gradient_histories,
        step_callback=observe_step,
    )


def _create_reaction_check(mol: Chem.Mol) -> StepCallback:
    def check_structure(positions: np.ndarray) -> None:
        if change := describe_structure_change(mol, positions * BOHR_ANGSTROM):
            raise CalculationError("reacted", f"{change} during the relaxation")

    return check_structure


def _build_state(scf_result: ScfResult) -> State:
    return State(
        energy_eh=scf_result.energy, s_squared=scf_result.s_squared, scf_repairs=list(scf_result.repairs)
    )


def _build_minimum_fields(minimum: VerifiedMinimum) -> dict[str, Any]:
    stationary_point = minimum.stationary_point
    curvature = minimum.curvature
    return {
        "positions_angstrom": (stationary_point.scf_result.positions * BOHR_ANGSTROM).tolist(),
        "state": _build_state(stationary_point.scf_result),
        "max_gradient_eh_bohr": float(np.abs(stationary_point.gradient).max()),
        "steps": minimum.step_count,
        "optimiser": stationary_point.optimiser,
        "planar": stationary_point.scf_result.mirror is not None,
        "lowest_mode_cm": curvature and curvature.lowest_wavenumber_cm,
        "frequencies_cm": curvature and curvature.frequencies_cm,
        "on_saddle": bool(curvature and curvature.is_unstable),
        "saddle_energies_eh": minimum.saddle_energies,
    }
