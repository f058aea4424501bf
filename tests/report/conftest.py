import shutil

import fake_workflow
import pytest

from qcflow.molecules.identity import canonicalize_molecule, count_atoms
from qcflow.recipe import load_recipe
from qcflow.record import Provenance
from qcflow.store.project import Project
from qcflow.store.records import RecordStore
from qcflow.store.rows import InputRow

MARKUP = "</script><img src=x onerror=document.title='ran'> \"{{ 1 + 1 }}\" <!--"
ROWS = [
    ("<b>x</b>", "c1ccsc1", {"family": "<i>rings</i>", "<u>note</u>": MARKUP}),
    (MARKUP, "c1ccoc1", {"family": "<i>rings</i>"}),
    ("pyridine", "c1ccncc1", {"family": "azine"}),
    ("duplicate", "n1ccccc1", {"family": "azine"}),
    ("no anion", "O", {}),
    ("queued", "N", {}),
]


@pytest.fixture(scope="session")
def project_directory(tmp_path_factory):
    """Three molecules are done (one listed twice), one is partial, one pending, and one row is rejected."""
    recipe = load_recipe("acceptor")
    rows = []
    for line, (name, smiles, cells) in enumerate(ROWS, start=2):
        canonical, molecule = canonicalize_molecule(smiles)
        rows.append(InputRow("", line, name, smiles, cells, None, canonical, count_atoms(molecule), None))
    rows.append(InputRow("", 8, "bad", "<s>C</s>", {}, None, None, 0, "not a valid SMILES"))
    project = Project.open_or_create(tmp_path_factory.mktemp("report") / "<em>p")
    project.add_rows(recipe, rows)
    with pytest.MonkeyPatch.context() as patch:
        fake_workflow.set_faults(patch, {"O electron": "scf"})
        for scale, smiles in enumerate(["c1ccoc1", "c1ccsc1", "c1ccncc1", "O"], start=1):
            record_store = RecordStore(project.path, recipe.key, smiles)
            record = fake_workflow.compute_fake_record(record_store, recipe, None)
            record.ions["hole"].vertical.energy_eh += 0.002 * scale
            record.ions["hole"].state.s_squared = 0.9 if smiles == "c1ccsc1" else 0.75
            record.provenance = [
                Provenance(
                    started="",
                    engine="tuned",
                    device="cpu",
                    seconds=900.0 * scale,
                    threads=2,
                    gradients=10,
                    versions={"pyscf": "9.9"},
                )
            ]
            record_store.save_record(record)
    return project.path


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium; .ci/chromium installs it")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def report_opener(browser):
    """A function that opens a report. A page error or a subresource request fails the test."""
    page = browser.new_page(offline=True)
    violations = []
    page.on("pageerror", violations.append)
    page.on("console", lambda message: message.type == "error" and violations.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or violations.append(request.url))

    def open_report(path):
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert violations == []
