"""The data of the page's molecule table, which listing.js renders one page of rows at a time."""

import base64
import gzip
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas
from rdkit import Chem
from rdkit.Chem.Draw import rdMolDraw2D

from qcflow.errors import InputError

_DRAWING_SIZE_PIXELS = (220, 130)
# Markup in RDKit's SVG that does not affect rendering.
_REDUNDANT_SVG_PATTERN = re.compile(
    r"<\?.*?\?>|<!--.*?-->| class='[^']*'|\s+xmlns:\w+='[^']*'"
    r"|(?:fill-rule|\w+-opacity|stroke-line\w+|font-style|font-weight|text-anchor):\w+;?"
)


def build_listing(
    table: pandas.DataFrame,
    headings: Mapping[str, str],
    structures: Sequence[str],
    extra_structures: Iterable[str] = (),
    spectra: Sequence[list[list[float]]] | None = None,
) -> dict[str, Any]:
    """Return the JSON data for listing.js.

    `table` starts with the columns `id` and `smiles`. `structures` has each row's valid SMILES, or ''.
    """
    columns = [
        {
            "name": name,
            "heading": headings.get(name, name),
            "numeric": (is_numeric := pandas.api.types.is_float_dtype(cells)),
            "cells": [_round_cell(cell) for cell in cells] if is_numeric else list(cells),
        }
        for name, cells in table.items()
    ]
    drawings = {
        smiles: _draw_molecule(smiles) for smiles in dict.fromkeys([*structures, *extra_structures]) if smiles
    }
    return {"columns": columns, "structures": list(structures), "drawings": drawings, "spectra": spectra}


def select_family_column(requested_name: str | None, columns: Iterable[str]) -> str | None:
    """Return `requested_name`, which must be in `columns`, or by default a column named "family"."""
    columns = list(columns)
    if requested_name is None:
        return next((name for name in columns if name.lower() == "family"), None)
    if requested_name not in columns:
        hint = f"available: {', '.join(columns)}" if columns else "the list has only IDs and SMILES"
        raise InputError(f"no column '{requested_name}' for the families; {hint}")
    return requested_name


def _round_cell(value: float) -> float | None:
    return float(f"{value:.15g}" if abs(value) >= 1e4 else f"{value:.7g}") if math.isfinite(value) else None


def _draw_molecule(smiles: str) -> str:
    """Return a base64 gzipped SVG, compressed separately so that the browser inflates only those shown."""
    drawer = rdMolDraw2D.MolDraw2DSVG(*_DRAWING_SIZE_PIXELS, -1, -1, True)  # labels as text, not as paths
    options = drawer.drawOptions()
    options.clearBackground = False
    options.fixedBondLength = 20
    options.bondLineWidth = 1.5
    options.minFontSize = 9
    options.additionalAtomLabelPadding = 0.1
    # Darker colours for F, S and Cl.
    options.updateAtomPalette({9: (0.0, 0.55, 0.6), 16: (0.7, 0.55, 0.0), 17: (0.0, 0.55, 0.0)})
    # A scaffold has no substituents, so it may fail sanitisation.
    drawer.DrawMolecule(Chem.MolFromSmiles(smiles) or Chem.MolFromSmiles(smiles, sanitize=False))
    drawer.FinishDrawing()
    svg = _REDUNDANT_SVG_PATTERN.sub("", drawer.GetDrawingText())
    return base64.b64encode(gzip.compress(svg.encode(), 6, mtime=0)).decode()
