"""The function that computes each part from the neutral minimum, by part name."""

import json
from collections.abc import Callable

from qcflow.errors import InputError
from qcflow.properties.registry import NEUTRAL_PART, PLUGIN_FIELD, get_part_spec
from qcflow.recipe import CARRIER_CHARGES, Carrier
from qcflow.record import Excitations, Ion, Neutral
from qcflow.relax.checkpoint import Checkpoint
from qcflow.utils.plugins import track_plugin
from qcflow.workflow.lower_neutral import find_lower_neutral_energy
from qcflow.workflow.steps import CalculationContext, NeutralReference, optimize_ion

Calculation = Callable[[CalculationContext, Neutral, NeutralReference, Checkpoint], object]

# The checkpoint section of the `NeutralReference`. It shares a namespace with the sections of the parts.
REFERENCE_SECTION = "neutral_reference"


def _create_ion_calculation(carrier: Carrier) -> Calculation:
    def compute_ion(
        context: CalculationContext, neutral: Neutral, reference: NeutralReference, checkpoint: Checkpoint
    ) -> Ion:
        ion = optimize_ion(context, reference, carrier, checkpoint)
        ion.lower_neutral_energy_eh = find_lower_neutral_energy(
            context, neutral, ion, checkpoint.get_section("lower_neutral")
        )
        return ion

    return compute_ion


def _compute_spectrum(
    context: CalculationContext, neutral: Neutral, reference: NeutralReference, checkpoint: Checkpoint
) -> Excitations:
    spectrum = context.recipe.spectrum
    if spectrum is None:
        raise InputError(f"the recipe {context.recipe.name!r} has no spectrum settings")
    return context.engine.compute_excitations(reference.scf_result, spectrum)


_calculations: dict[str, Calculation] = {
    **{carrier: _create_ion_calculation(carrier) for carrier in CARRIER_CHARGES},
    "spectrum": _compute_spectrum,
}


def register_calculation(name: str, calculation: Calculation) -> None:
    """Set the function that computes a part.

    Call this at import time of the module that defines `calculation`; workers import that module.

    Parameters
    ----------
    name : str
        The name of a part that was passed to `qcflow.properties.registry.register_part`.
    calculation : callable
        ``(context, neutral, reference, checkpoint) -> result``, with these arguments:

        - `context` (`CalculationContext`): the RDKit molecule, the engine and the recipe.
        - `neutral` (`qcflow.record.Neutral`): the stored neutral minimum, with positions in Å.
        - `reference` (`NeutralReference`): the SCF result at that minimum, in atomic units.
        - `checkpoint` (`Checkpoint`): the part's section for intermediate arrays, which a resumed run loads.

        The result is any finite JSON value. A `CalculationError` is recorded as the part's failure.

    Raises
    ------
    InputError
        If no part with this `name` is registered.
    ValueError
        If `name` is reserved or includes a settings key, the part already has a calculation, or
        `calculation` is defined in ``__main__``.
    """
    if get_part_spec(name).name != name or name in (NEUTRAL_PART, REFERENCE_SECTION):
        raise ValueError(f"name {name!r} is reserved or includes a settings key")
    if name in _calculations:
        raise ValueError(f"the part {name!r} already has a calculation")
    track_plugin(calculation)
    _calculations[name] = calculation


def compute_part(
    part: str,
    context: CalculationContext,
    neutral: Neutral,
    reference: NeutralReference,
    checkpoint: Checkpoint,
) -> object:
    """Compute a part other than the neutral. Raise InputError if it has no registered calculation."""
    spec = get_part_spec(part)
    if spec.name not in _calculations:
        raise InputError(f"the part {spec.name!r} has no calculation: call register_calculation")
    result = _calculations[spec.name](context, neutral, reference, checkpoint)
    if spec.record_field != PLUGIN_FIELD:
        return result
    try:
        # The JSON round trip makes the result equal to the value loaded from the saved record.
        return json.loads(json.dumps(result, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the result of the part {spec.name!r} is not finite JSON: {error}") from None
