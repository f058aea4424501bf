import pytest

from qcflow import ml


@pytest.fixture
def table(library):
    return library.head(100).copy()


@pytest.fixture(scope="session")
def model(library, tmp_path_factory):
    """The default model, trained on the first 100 molecules and saved."""
    return ml.train(library.head(100), ["hole", "level"], tmp_path_factory.mktemp("model"), quiet=True)
