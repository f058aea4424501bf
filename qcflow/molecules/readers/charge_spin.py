"""Detection of columns and SDF properties that state a charge or a spin other than a neutral singlet's."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Headings match in lower case, without units and punctuation. The first quantity that matches applies.
_HEADING_PATTERNS = {
    "charge and multiplicity": r"(charge|chg)(and)?(spin)?(multiplicity|mult|spin)$",
    "charge": r"((?<!dis)charge|cha?rg|chg|totq|totalq)(state|ofmolecule)?$",
    "multiplicity": r"(multiplicity|multip|multi|mult|2s1)$",
    "spin": r"(spin(state|s|2s|quantumnumber)?|^uhf|^2s|^nopen|unpaired(e|electrons)?|radicalelectrons)$",
    "state": r"^(electronic|ground)?state$",
}
# Headings that describe an atom, or a state other than that of the row's molecule.
_EXCLUDED_HEADING_PATTERN = (
    r"partial|mulliken|gasteiger|hirshfeld|atom|max|(?<![a-z])min|positive|negative|abs|nuclear"
    r"|(?<![a-z])(cat|an|counter)?ion|excited|carrier|(?<![a-z])ph\d"
)
_MAX_PLAUSIBLE_VALUE = 12  # a larger "spin" is a spin-coating speed, for example
_ASSIGNMENT = re.compile(r"([A-Za-z_]+) *[=:] *([-+−]?[\w./]+[-+]?)")


def find_charge_spin_problem(cells: Iterable[tuple[str, str]]) -> str | None:
    """Return the rejection reason if the (heading, value) `cells` contradict a neutral singlet, else None."""
    conflicts = [
        f"{heading} = {value}"
        for heading, value in cells
        if value
        and (quantity := _classify_heading(heading))
        and _contradicts_neutral_singlet(quantity, value)
    ]
    if not conflicts:
        return None
    return f"the stated charge or spin is not that of a neutral singlet: {', '.join(conflicts)}"


def parse_assignments(text: str) -> list[tuple[str, str]]:
    """Return the (name, value) pairs in free text such as `charge=2 mult=3`."""
    return _ASSIGNMENT.findall(text)


@lru_cache(maxsize=4096)
def _classify_heading(heading: str) -> str | None:
    heading = heading.lower()
    if re.search(_EXCLUDED_HEADING_PATTERN, heading):
        return None
    normalized_heading = re.sub(r"(?<=.)[(\[].*[)\]]$|[\W_]", "", heading)
    return next(
        (
            quantity
            for quantity, pattern in _HEADING_PATTERNS.items()
            if re.search(pattern, normalized_heading)
        ),
        None,
    )


def _contradicts_neutral_singlet(quantity: str, value: str) -> bool:
    value = value.lower().replace("−", "-").strip("\"'")
    if re.search(r"doublet|triplet|quartet|quintet|sextet|septet|radical|open.shell|high.spin", value):
        return True
    if re.fullmatch(r"(mono|di|tri)?(cat|an)ion(ic)?|[td]\d", value):
        return True
    if quantity == "state":
        return False
    if quantity == "charge and multiplicity":
        charge, *other_values = re.split(r"[\s,;/]+", value.strip("()[]"))
        multiplicity = other_values[0] if other_values else ""
        return _contradicts_neutral_singlet("charge", charge) or _contradicts_neutral_singlet(
            "multiplicity", multiplicity
        )
    # 2, +2, 2+, 2.0, 1/2 or S=1, with any unit or remark after it.
    match = re.fullmatch(r"(?:s ?= ?)?[-+]?(\d+(?:[.,]\d+)?)(?:/2|[-+])?(?: ?[a-z(].*)?", value)
    if not match:
        return quantity == "charge" and value in ("+", "positive", "negative")
    number = float(match[1].replace(",", "."))
    if number > _MAX_PLAUSIBLE_VALUE:
        return False
    if quantity == "charge":
        return round(number) != 0 and abs(number - round(number)) < 0.01
    # A spin of 1 could be S, 2S or the multiplicity, so it is not accepted as a singlet.
    return number > 1 if quantity == "multiplicity" else number > 0.1
