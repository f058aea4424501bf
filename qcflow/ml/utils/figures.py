"""Figure creation without pyplot, so that plotting needs no display and keeps no global state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qcflow.ml.utils.overwriting import replace_output


@contextmanager
def create_figure_panels(
    path: Path, titles: Sequence[str], width: float = 5.5, height: float = 4.0
) -> Iterator[list[Axes]]:
    """Yield a row of titled axes, each `width` × `height` inches, then save the figure to `path`."""
    # A column name may contain dollar signs, which must not be parsed as mathtext.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((width * len(titles), height), layout="constrained")
        panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
        for axes, title in zip(panels, titles, strict=True):
            axes.set_title(title)
        yield panels
        with replace_output(path) as temporary_path:
            figure.savefig(temporary_path, dpi=130)
