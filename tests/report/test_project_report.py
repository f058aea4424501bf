import html
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcflow
from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe, Relaxation, load_recipe
from qcflow.record import Provenance
from qcflow.report.charts import build_histogram
from qcflow.report.methods import build_methods_paragraph
from qcflow.report.record_statistics import RecordStatistics
from qcflow.store.project import Project
from qcflow.store.records import RecordStore


def read_section_text(path, name):
    markup = re.search(f'<section id="{name}">(.*?)</section>', path.read_text("utf-8"), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def test_report_values_match_records(project_directory, tmp_path):
    expected_paths = sorted(project_directory.rglob("*"))
    report = qcflow.write_report(project_directory, tmp_path / "report.html")
    assert sorted(project_directory.rglob("*")) == expected_paths
    assert "4 done 1 partial 1 rejected 1 pending" in read_section_text(report, "progress")
    lambda_h_ev = qcflow.results(project_directory).drop_duplicates("canonical_smiles").lambda_h_ev
    assert f"4 values, median {lambda_h_ev.median():.3f}, from {lambda_h_ev.min():.3f}" in read_section_text(
        report, "distributions"
    )
    assert f"<i>rings</i> 2 {lambda_h_ev[:2].mean():.3f}" in read_section_text(report, "families")
    assert "scf electron 1 no anion : no convergence" in read_section_text(report, "failures")
    assert "5.00 core-hours, for 40 DFT gradients" in read_section_text(report, "cost")
    assert "The brightest 4 of 4" in read_section_text(report, "spectra")
    for expected_text in [
        "B3LYP/3-21G*",
        "PySCF 9.9",
        "hole (4 molecules)",
        "electron (3 molecules)",
        "0.900",
        "3.54 eV",
    ]:
        assert expected_text in read_section_text(report, "methods")


def test_methods_omit_steps_absent_from_records(project_directory):
    record = RecordStore(project_directory, load_recipe().key, "O").load_record()
    method = Method(functional="pbe0", basis="def2-svp", dispersion="d3bj")
    recipe = Recipe(method=method, relaxation=Relaxation(curvature="none"))
    statistics = RecordStatistics()
    statistics.add_record(record, recipe)
    text = build_methods_paragraph(recipe, statistics)
    assert "PBE0-D3(BJ)/def2-SVP" in text
    assert "not checked for imaginary modes" in text
    assert not re.search("VWN|electron|TD-DFT|saddle|methyl|geomeTRIC|GPU", text)
    assert "checked" not in build_methods_paragraph(Recipe(), statistics)  # the record has no lowest mode

    record.neutral.lowest_mode_cm = 50.0
    record.neutral.saddle_energies_eh = [-99.0]
    statistics = RecordStatistics()
    statistics.add_record(record, Recipe())
    assert re.search(
        "1 out of 2 stationary points.*In 1 of 2 cases", build_methods_paragraph(Recipe(), statistics)
    )


def build_paragraph_for_engines(project_directory, engine_names):
    record = RecordStore(project_directory, load_recipe().key, "O").load_record()
    versions = {"qcflow": "1.2", "pyscf": "9.9", "dftd3": "3.4"}
    record.provenance = [
        Provenance(started="", engine=name, device="cpu", threads=1, versions=versions)
        for name in engine_names
    ]
    statistics = RecordStatistics()
    statistics.add_record(record, Recipe())
    return build_methods_paragraph(Recipe(), statistics)


def test_methods_attribute_pyscf_and_density_fitting_to_built_in_engines_only(project_directory):
    text = build_paragraph_for_engines(project_directory, ["tuned"])
    assert "with spherical basis functions" in text
    assert "PySCF 9.9 and simple-dftd3 3.4, with density fitting in qcflow's tuned engine." in text
    assert "plugin" not in text

    text = build_paragraph_for_engines(project_directory, ["custom"])
    assert "They used qcflow 1.2. Energies and gradients were computed by the plugin engine 'custom'." in text
    assert not re.search("PySCF|dftd3|density fitting|spherical", text)

    text = build_paragraph_for_engines(project_directory, ["custom", "tuned"])
    assert "with density fitting in qcflow's tuned engine. Some energies and gradients" in text


@pytest.mark.parametrize("row_slice", [slice(-2, None), slice(-1, None)], ids=["pending", "rejected"])
def test_project_without_results_has_report(project_directory, tmp_path, row_slice):
    Project.open_or_create(tmp_path / "new").add_rows(
        load_recipe("acceptor"), Project(project_directory).get_table().rows[row_slice]
    )
    report = qcflow.write_report(tmp_path / "new", tmp_path / "report.html")
    assert read_section_text(report, "methods") == "Methods Nothing has been computed yet."


def test_invalid_arguments_are_rejected(project_directory, tmp_path):
    output_path = tmp_path / "report.html"
    for arguments, options, message in [
        ((tmp_path, output_path), {}, "neither a project nor a model"),
        ((project_directory, project_directory / "results.csv"), {}, "ends in .html"),
        ((project_directory, project_directory / "records" / "r.html"), {}, "reserved by the project"),
        ((project_directory, output_path), {"family": "kind"}, "no column 'kind'.*family"),
        ((project_directory, output_path), {"data": project_directory}, "for a model's report"),
        ((project_directory, output_path, "pbe0-d3-def2-svp"), {}, "no results for this recipe"),
    ]:
        with pytest.raises(InputError, match=message):
            qcflow.write_report(*arguments, **options)
    assert not output_path.exists()


def test_report_command_runs_without_ml_extra_or_pyscf(project_directory, tmp_path):
    blocked_modules = ["matplotlib", "sklearn", "shap", "qcflow.ml.training.model", "pyscf", "distributed"]
    script = (
        f"import sys; sys.modules |= dict.fromkeys({blocked_modules}); from qcflow.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "report", project_directory, "-o", tmp_path / "r.html"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == (f"Wrote {tmp_path / 'r.html'}\n", "")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-(2.0**30), 2.0**30, width=32), min_size=1))
def test_histogram_counts_every_value_within_axis_range(values):
    chart = build_histogram(values, "x")
    assert sum(count for _, _, count in chart.bars) == len(values)
    assert 2 <= len(set(chart.x.ticks)) == len(chart.x.ticks) <= 9
    assert all(chart.x.start_pixel <= chart.x.to_pixel(value) <= chart.x.end_pixel for value in values)
