import itertools
from dataclasses import replace

import pandas
import pytest

import qcflow
from qcflow.errors import InputError
from qcflow.store.project import Project

WAIT_FOR_IMAGES_SCRIPT = (
    "images => Promise.all(images.map("
    "image => image.src ? image.decode() : new Promise(resolve => image.onload = resolve)))"
)


def get_visible_ids(page):
    return page.locator("#listing .id").all_text_contents()


def search_ids(page, query):
    page.fill("#search", query)
    return get_visible_ids(page)


def get_image_widths(page, selector):
    images = page.locator(selector)
    images.evaluate_all(WAIT_FOR_IMAGES_SCRIPT)
    return images.evaluate_all("images => images.map(image => image.naturalWidth)")


def test_table_escapes_markup_sorts_and_filters(project_directory, tmp_path, report_opener):
    table = qcflow.results(project_directory)
    page = report_opener(qcflow.write_report(project_directory, tmp_path / "report.html"))
    assert get_visible_ids(page) == list(table.id)
    assert page.locator("b, u, s, em, i:not([class]), img[onerror]").count() == 0
    assert page.title() == "<em>p · qcflow report"
    assert get_image_widths(page, "#listing img") == [220] * 6
    assert page.locator("#listing .sticks").count() == 5

    ascending_ids = list(table.sort_values("lambda_h_ev", kind="stable").id)
    page.click("#listing button[title=lambda_h_ev]")
    assert get_visible_ids(page) == ascending_ids
    page.click("#listing button[title=lambda_h_ev]")
    assert (get_visible_ids(page)[0], get_visible_ids(page)[-2:]) == ("no anion", ["queued", "bad"])

    assert search_ids(page, "<B>x</b>") == ["<b>x</b>"]
    assert search_ids(page, "azine duplicate") == ["duplicate"]
    assert search_ids(page, "lambda_h_ev<0.4 homo_ev<=-6") == ["<b>x</b>", table.id[1]]
    assert search_ids(page, "nothing") == []
    page.click("#flags button[data-text=spin_contamination_h]")
    assert get_visible_ids(page) == ["<b>x</b>"]

    assert page.locator("#lambdas circle.hollow").get_attribute("data-row") == "0"
    point = page.locator("#lambdas circle[data-row='1']")
    point.dispatch_event("mouseover")
    assert page.text_content("#tooltip") == table.id[1]
    point.dispatch_event("click")
    assert get_visible_ids(page) == [table.id[1]]


def test_large_table_is_paginated(project_directory, tmp_path, report_opener):
    table = Project(project_directory).get_table()
    rows = [
        replace(table.rows[index % 6], id=f"m{index}", line=index, extra={"n": str(-index)})
        for index in range(10_000)
    ]
    Project.open_or_create(tmp_path / "large").add_rows(table.combined_recipe, rows)
    page = report_opener(qcflow.write_report(tmp_path / "large", tmp_path / "report.html"))
    page.click("#next")
    assert (page.text_content("#count"), get_visible_ids(page)[0]) == ("51–100 of 10,000", "m50")
    page.click("#listing button[title=n]")
    assert get_visible_ids(page) == [f"m{index}" for index in range(9999, 9949, -1)]
    assert search_ids(page, "m7777") == ["m7777"]


@pytest.fixture(scope="module")
def training_table():
    fragments = itertools.product(
        ["C", "F", "Cl", "N", "O", "N#C"], ["s", "o"], ["", "C", "CC", "C=C", "C#C"]
    )
    rows = [
        (
            f"{substituent}c1ccc({heteroatom}1){side_chain}",
            f"<b>{heteroatom}</b>",
            len(side_chain) + ord(heteroatom),
        )
        for substituent, heteroatom, side_chain in fragments
    ]
    return pandas.DataFrame(rows, columns=["smiles", "kind", "<i>y</i>"])


@pytest.fixture(scope="module")
def model(training_table, tmp_path_factory):
    ml = pytest.importorskip("qcflow.ml", exc_type=ImportError)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield ml.train(
            training_table,
            "<i>y</i>",
            tmp_path_factory.mktemp("model"),
            model="lightgbm",
            features="morgan",
            params={"n_estimators": 10},
            quiet=True,
        )


def test_model_report_shows_parity_family_errors_and_shap(model, training_table, tmp_path, report_opener):
    from qcflow import ml

    page = report_opener(qcflow.write_report(model.model_directory, tmp_path / "scaffolds.html"))
    assert page.locator(".parity circle").count() == len(model.held_out) == len(get_visible_ids(page))
    assert get_image_widths(page, ".errors img") == [220, 220]
    assert f"{model.scores.mae[0]:#.3g}" in page.text_content("#scores")
    assert page.locator(".shap td").first.text_content() == ml.explain(model).feature[0]

    page = report_opener(
        qcflow.write_report(model, tmp_path / "kinds.html", family="kind", data=training_table)
    )
    thiophenes = model.held_out[model.held_out.smiles.str.contains("s")]
    expected_mae = (thiophenes["<i>y</i>_pred"] - thiophenes["<i>y</i>"]).abs().mean()
    assert f"{expected_mae:#.3g}" in page.locator(".errors tr", has_text="<b>s</b>").text_content()
    assert page.locator("b, i:not([class])").count() == 0


def test_model_family_column_requires_training_data(model, training_table, tmp_path):
    for options, message in [
        ({"family": "kind"}, "--data"),
        ({"data": training_table}, "no column 'family'.*kind"),
        ({"data": pandas.DataFrame({"smiles": ["CCO"], "family": ["a"]})}, "none of this model's"),
    ]:
        with pytest.raises(InputError, match=message):
            qcflow.write_report(model, tmp_path / "report.html", **options)
