"""The flags that the neutral and the ions have in common."""

from collections.abc import Iterator

from qcflow.errors import STALE_FLAG
from qcflow.record import Minimum

# These exclude a value from training; the other flags are informational.
UNRELIABLE_FLAGS = (
    STALE_FLAG,
    "spin_contamination",
    "negative_half",
    "higher_conformer",
    "ambiguous_minimum",
    "bond_stretched",
    "imaginary_mode",
    "small_gap",
    "triplet_below_singlet",
)


def iter_minimum_flags(minimum: Minimum, is_scf_repaired: bool) -> Iterator[str]:
    if minimum.saddle_energies_eh:
        yield "saddle_followed"
    if minimum.on_saddle:
        yield "imaginary_mode"
    if is_scf_repaired:
        yield "scf_repaired"
