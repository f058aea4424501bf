"""Writes a report: selects the project or model template, renders it, and protects existing files."""

import hashlib
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas

from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.report.project import build_project_context
from qcflow.store.backup import back_up_file
from qcflow.store.layout import INDEX_FILE, is_project
from qcflow.store.project import Project, is_reserved_project_path
from qcflow.store.results import ProjectResults
from qcflow.utils.files import write_atomically
from qcflow.utils.progress import print_warning
from qcflow.utils.text import format_count, format_duration

if TYPE_CHECKING:
    from qcflow.ml import Model

_CHECKSUM_MARKER = b"<!-- qcflow sha256 "
_TITLE_SUFFIX = " · qcflow report</title>".encode()


def write_report(
    source: "str | Path | Model",
    output_path: Path,
    recipe: Recipe | str | Path | None,
    family: str | None,
    data: str | Path | pandas.DataFrame | None,
    overwrite: bool = False,
) -> None:
    """Implement `qcflow.write_report`, which documents the parameters."""
    if output_path.is_dir() or output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write the report to {output_path}: pass a file name that ends in .html")
    if is_reserved_project_path(output_path):
        raise InputError(
            f"cannot write the report to {output_path}: that directory is reserved by the project"
        )
    previous_content = output_path.read_bytes() if output_path.exists() and not overwrite else b""
    # Versions up to 0.3.0 wrote no checksum, and an editor may drop it.
    is_unverifiable = _TITLE_SUFFIX in previous_content and _CHECKSUM_MARKER not in previous_content
    if previous_content and not (is_unverifiable or _has_valid_checksum(previous_content)):
        raise InputError(
            f"{output_path} exists and is not an unedited report; choose another name, or pass --overwrite"
        )
    if isinstance(source, str | Path):
        source = Path(source).expanduser()
    if isinstance(source, Path) and is_project(source):
        if data is not None:
            raise InputError("--data is for a model's report; a project's report reads the project's columns")
        page = _render_template(
            "project.html", build_project_context(ProjectResults(Project(source), recipe), family)
        )
    elif isinstance(source, Path) and not (source / "model.json").exists():
        raise InputError(
            f"{source} is neither a project nor a model: it has no {INDEX_FILE} and no model.json"
        )
    else:
        from qcflow.report.model import build_model_context  # needs the `ml` extra

        page = _render_template("model.html", build_model_context(source, family, data, recipe))
    if is_unverifiable:
        backup_path = back_up_file(output_path.parent, output_path)
        print_warning(f"{output_path} may have been edited; that version is kept as {backup_path}")
    write_atomically(output_path, _append_checksum(page.encode(errors="replace")))


def _append_checksum(content: bytes) -> bytes:
    return content + _CHECKSUM_MARKER + hashlib.sha256(content).hexdigest().encode() + b" -->\n"


def _has_valid_checksum(content: bytes) -> bool:
    return _append_checksum(content.rpartition(_CHECKSUM_MARKER)[0]) == content


def _render_template(template_name: str, context: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qcflow.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "format_count": format_count,
        "format_duration": format_duration,
        "format_number": _format_number,
    }
    return environment.get_template(template_name).render(
        context, version=version("qcflow"), today=date.today()
    )


def _format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "" if pandas.isna(value) else format(value, format_spec).replace("-", "−")
