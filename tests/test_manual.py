"""The examples of the README and the manual, run as written in a copy of the repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "datasets/README.md"]
# Matching examples install packages, take hours, or need a cluster, a GPU or third-party data.
SKIPPED_EXAMPLE_PATTERN = re.compile(
    r"venv|benchmarks/|datasets/molecules.csv|--cluster|--scheduler|cuda|pairs.csv"
)


def extract_examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        re.sub(r"(?m)^pip install.*", "", block)
        for block in blocks
        if not SKIPPED_EXAMPLE_PATTERN.search(block)
    ]


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """Module-scoped, since later pages use the README's project and model."""
    work_directory = tmp_path_factory.mktemp("manual")
    for name in ("examples", "datasets"):
        shutil.copytree(ROOT / name, work_directory / name)
    return work_directory


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_examples_run(page, work_directory):
    path_variable = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, command in (("sh", ["bash", "-ex", "-c"]), ("python", [sys.executable, "-c"])):
        script = "".join(extract_examples(page, language))
        subprocess.run([*command, script], cwd=work_directory, env=os.environ | path_variable, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked_path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
