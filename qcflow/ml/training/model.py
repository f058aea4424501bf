"""A trained model and its directory, which holds only JSON and plain arrays, so that loading runs no code."""

import hashlib
import io
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.features.blocks import FEATURE_BLOCKS
from qcflow.ml.models.serialization import deserialize_value, serialize_value
from qcflow.ml.training.calibration import CalibratedModel, list_calibration_blocks
from qcflow.ml.utils.outputs import check_output_directory, write_table, write_text
from qcflow.utils.files import write_atomically

FORMAT_VERSION = 2
MANIFEST_FILE_NAME = "model.json"
ARRAYS_FILE_NAME = "arrays.npz"
_STAGED_ARRAYS_TEMPLATE = ".arrays-{}.npz"  # named by SHA-256 until the manifest is written
_LIBRARIES = ("qcflow", "rdkit", "tblite", "numpy", "scipy", "scikit-learn", "lightgbm", "optuna")
_OPTIONAL_LIBRARIES = ("xgboost", "xgboost-cpu", "torch", "torch-geometric")


def get_library_versions() -> dict[str, str]:
    versions = {}
    for name in (*_LIBRARIES, *_OPTIONAL_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@dataclass
class Model:
    """A trained model of single molecules, as `train` and `load_model` return it.

    Attributes
    ----------
    targets
        Names of the target columns.
    calibrated_model
        The fitted model with its intervals and applicability domains.
    scores
        Test-set metrics, one row for each target and each of the model and its two baselines. They come from
        a fit on the training rows alone. Errors are in the unit of the target.
    held_out
        The test rows, with their labels and that fit's predictions and 90% intervals.
    about
        Provenance: the data's SHA-256, sources, levels of theory, recipes and row counts, the split, the seed
        and the library versions.
    model_directory
        The directory that the model was last saved to or loaded from, or None.
    arrays_sha256
        SHA-256 of the saved `arrays.npz`, or '' if the model is unsaved.
    """

    targets: list[str]
    calibrated_model: CalibratedModel = field(repr=False)
    scores: pandas.DataFrame = field(repr=False)
    held_out: pandas.DataFrame = field(repr=False)
    about: dict[str, Any] = field(repr=False)
    model_directory: Path | None = None
    arrays_sha256: str = field(default="", repr=False)

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names of the feature blocks that prediction needs."""
        return list_calibration_blocks(self.calibrated_model.model_config)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write `model.json`, `arrays.npz`, `scores.csv` and `held_out.csv`.

        An interrupted call leaves either the previous model or this one loadable.

        Parameters
        ----------
        folder
            The model directory, which is created if necessary.
        overwrite
            Whether to replace a model in that directory.

        Raises
        ------
        InputError
            If the directory holds unrelated files, or holds a model and `overwrite` is false.
        """
        model_directory = Path(folder)
        check_model_directory(model_directory, overwrite)
        arrays: dict[str, Any] = {}
        structure = serialize_value(
            [self.calibrated_model, json.dumps(self.held_out.to_dict("list"))], arrays
        )
        array_buffer = io.BytesIO()
        np.savez_compressed(array_buffer, allow_pickle=False, **arrays)
        model_config = self.calibrated_model.model_config
        digest = hashlib.sha256(array_buffer.getbuffer()).hexdigest()
        manifest = {
            "format_version": FORMAT_VERSION,
            "targets": self.targets,
            "model": model_config.model,
            "hyperparameters": model_config.hyperparameters,
            "features": model_config.feature_set,
            "block_versions": {block: FEATURE_BLOCKS[block].version for block in self.blocks},
            "about": self.about,
            "scores": json.loads(self.scores.to_json(orient="records", double_precision=15)),
            "arrays_sha256": digest,
            "structure": structure,
        }
        # Replacing the manifest is the atomic commit point, so a kill at any step leaves a loadable model.
        staged_path = model_directory / _STAGED_ARRAYS_TEMPLATE.format(digest)
        write_atomically(staged_path, array_buffer.getbuffer())
        write_text(json.dumps(manifest, indent=1), model_directory / MANIFEST_FILE_NAME)
        staged_path.replace(model_directory / ARRAYS_FILE_NAME)
        for stale_path in model_directory.glob(_STAGED_ARRAYS_TEMPLATE.format("*")):
            stale_path.unlink(missing_ok=True)
        write_table(self.scores, model_directory / "scores.csv")
        write_table(self.held_out, model_directory / "held_out.csv")
        self.model_directory = model_directory.resolve()
        self.arrays_sha256 = digest


def check_model_directory(model_directory: Path, overwrite: bool) -> None:
    # Other libraries also write a model.json. With arrays.npz present, even a corrupt one counts as qcflow's.
    check_output_directory(
        model_directory,
        MANIFEST_FILE_NAME,
        None if (model_directory / ARRAYS_FILE_NAME).is_file() else "format_version",
    )
    if (model_directory / MANIFEST_FILE_NAME).exists() and not overwrite:
        raise InputError(
            f"{model_directory} already holds a model; choose another directory, or pass --overwrite"
        )


def load_model(model: "Model | str | Path") -> Model:
    """Load a model of single molecules. Warn if it was trained with another RDKit release.

    Parameters
    ----------
    model
        A model directory, or a `Model`, which is returned unchanged.

    Returns
    -------
    Model
        The model.

    Raises
    ------
    InputError
        If the directory holds no model, a corrupt model or a pair model, or one with a newer format or with
        other feature versions.
    """
    if isinstance(model, Model):
        return model
    model_directory = Path(model)
    with open_manifest(model_directory) as manifest:
        _check_compatibility(manifest, model_directory)
        staged_path = model_directory / _STAGED_ARRAYS_TEMPLATE.format(manifest["arrays_sha256"])
        array_bytes = (
            staged_path if staged_path.is_file() else model_directory / ARRAYS_FILE_NAME
        ).read_bytes()
        if (digest := hashlib.sha256(array_bytes).hexdigest()) != manifest["arrays_sha256"]:
            raise ValueError(f"{ARRAYS_FILE_NAME} is not the one that was saved")
        calibrated_model, held_out = deserialize_value(
            manifest["structure"], dict(np.load(io.BytesIO(array_bytes), allow_pickle=False))
        )
        return Model(
            manifest["targets"],
            calibrated_model,
            pandas.DataFrame(manifest["scores"]),
            pandas.DataFrame(json.loads(held_out)),
            manifest["about"],
            model_directory.resolve(),
            digest,
        )


@contextmanager
def open_manifest(model_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the parsed manifest. Report a decoding error in the `with` block as an `InputError`."""
    if not (model_directory / MANIFEST_FILE_NAME).is_file():
        raise InputError(
            f"{model_directory} is not a model: it has no {MANIFEST_FILE_NAME}. `qcflow train` makes one"
        )
    try:
        manifest = json.loads((model_directory / MANIFEST_FILE_NAME).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"the model in {model_directory} was saved by a later qcflow; upgrade to use it")
        yield manifest
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        raise InputError(
            f"the model in {model_directory} is damaged ({error}); copy or train it again"
        ) from None


def _check_compatibility(manifest: dict[str, Any], model_directory: Path) -> None:
    if "devices" in manifest:
        raise InputError(f"{model_directory} is a model of donor/acceptor pairs; use it with `qcflow screen`")
    for block, version in manifest["block_versions"].items():
        if block not in FEATURE_BLOCKS or FEATURE_BLOCKS[block].version != version:
            raise InputError(
                f"this qcflow computes the {block} features differently; train {model_directory} again"
            )
    trained_version = manifest["about"]["versions"]["rdkit"]
    installed_version = metadata.version("rdkit")
    if trained_version.split(".")[:2] != installed_version.split(".")[:2]:
        message = (
            f"{model_directory} was trained with RDKit {trained_version}, not {installed_version}; "
            "some feature values may differ"
        )
        warnings.warn(message, stacklevel=3)
