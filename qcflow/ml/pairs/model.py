"""A trained model of donor/acceptor pairs. Its directory holds the devices and hyperparameters as JSON."""

import json
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.protocols import LabelProtocol
from qcflow.ml.evaluation.nested_cv import NestedCrossValidator
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.model_selection.differential_evolution import DEFAULT_TRIAL_COUNT
from qcflow.ml.model_selection.schemes import Scheme
from qcflow.ml.models.registry import Hyperparameters
from qcflow.ml.pairs.devices import Devices
from qcflow.ml.pairs.evaluator import PairEvaluator, build_device_comparison
from qcflow.ml.pairs.regressor import PAIR_MODEL_NAMES, SIDES, PairRegressor
from qcflow.ml.training.calibration import MIN_RESIDUAL_COUNT
from qcflow.ml.training.intervals import compute_group_quantiles, compute_residual_quantiles
from qcflow.ml.training.model import (
    ARRAYS_FILE_NAME,
    FORMAT_VERSION,
    MANIFEST_FILE_NAME,
    check_model_directory,
    get_library_versions,
    open_manifest,
)
from qcflow.ml.utils.outputs import write_table, write_text


@dataclass(frozen=True)
class PairModel:
    """A trained model of donor/acceptor pairs, as `train_pairs` and `load_pair_model` return it.

    Attributes
    ----------
    model
        `pair-ridge`, `pair-svr` or `pair-knn`.
    features
        `physical`, `fingerprints` or `both`.
    hyperparameters
        The hyperparameters, tuned on all devices.
    devices
        The training devices.
    scores
        Nested cross-validation metrics of the model and two baselines, as in `Extrapolation.scores`.
    held_out
        The `id`, `family`, `measured` and out-of-fold `predicted` value of each scored device.
    about
        Provenance: the row count, scheme, seed and library versions.
    margins
        Offsets from a prediction to the bounds of its 90% interval, shape (2,), in the unit of the target;
        NaN with fewer than 19 residuals.
    """

    model: str
    features: str
    hyperparameters: Hyperparameters
    devices: Devices = field(repr=False)
    scores: pandas.DataFrame = field(repr=False)
    held_out: pandas.DataFrame = field(repr=False)
    about: dict[str, Any] = field(repr=False)
    margins: np.ndarray = field(repr=False)

    @cached_property
    def regressor(self) -> PairRegressor:
        """The `PairRegressor`, fitted on all devices at first access."""
        regressor = PairRegressor(self.model.removeprefix("pair-"), **self.hyperparameters)
        return regressor.fit(self.devices.X(self.features), self.devices.y)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write `model.json`, which includes the devices, and `scores.csv` and `held_out.csv`.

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
        protocol = self.devices.protocol
        manifest = {
            "format_version": FORMAT_VERSION,
            "targets": [self.devices.target],
            "model": self.model,
            "hyperparameters": self.hyperparameters,
            "features": self.features,
            "about": self.about,
            "scores": json.loads(self.scores.to_json(orient="records", double_precision=15)),
            "held_out": self.held_out.to_dict("list"),
            "margins": self.margins.tolist(),
            "devices": vars(self.devices)
            | {"rows": self.devices.rows.to_dict("list"), "protocol": protocol and asdict(protocol)},
        }
        write_text(json.dumps(manifest, indent=1), model_directory / MANIFEST_FILE_NAME)
        # An overwritten model of single molecules leaves its arrays behind.
        (model_directory / ARRAYS_FILE_NAME).unlink(missing_ok=True)
        write_table(self.scores, model_directory / "scores.csv")
        write_table(self.held_out, model_directory / "held_out.csv")


def train_pairs(
    devices: Devices,
    output: str | Path | None = None,
    *,
    model: str = PAIR_MODEL_NAMES[0],
    features: str | None = None,
    params: Hyperparameters | None = None,
    scheme: Scheme | str | None = None,
    trials: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    executor: Executor | None = None,
    quiet: bool = False,
) -> PairModel:
    """Score a pair model as `extrapolate` does, then tune it on all devices under the same scheme.

    Parameters
    ----------
    devices
        The result of `load_devices`.
    output
        Directory to save the model in; None saves nothing.
    model
        `pair-ridge`, `pair-svr` or `pair-knn`.
    features
        `physical`, `fingerprints` or `both`. The default is `physical` if the table has descriptors, and
        otherwise `fingerprints`.
    params
        Hyperparameters to keep fixed during tuning.
    scheme
        A `Scheme` or its name. The default is LOGO if there are families, and otherwise LOO-interpolation.
    trials
        Approximate maximum number of trials per search. The default is 300; 0 disables tuning.
    seed
        Seed of the folds, searches and bootstrap.
    overwrite
        Whether to replace a model in `output`.
    executor
        Executor for the outer folds; None runs them in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    PairModel
        The trained model, with its scores.

    Raises
    ------
    InputError
        If an argument is invalid, there are too few families, or `output` may not be written.
    """
    if output is not None:
        check_model_directory(Path(output), overwrite)
    features = devices.resolve_feature_set(features)
    scheme = Scheme.from_families(devices.families, scheme)
    comparison = build_device_comparison(
        devices, [model], [features], params or {}, DEFAULT_TRIAL_COUNT if trials is None else trials
    )
    validator = NestedCrossValidator(comparison, seed, executor=executor, quiet=quiet)
    evaluator = comparison.candidates[0].evaluator
    assert isinstance(evaluator, PairEvaluator)
    report = validator.evaluate_schemes([scheme])
    hyperparameters = evaluator.tune_regressor(
        devices.y, validator.build_validation_plan(scheme), np.arange(len(devices))
    ).hyperparameters
    held_out = report.predictions[report.predictions["model"] == model].loc[:, "id":].reset_index(drop=True)
    about = {"rows": len(devices), "scheme": scheme.label, "seed": seed, "versions": get_library_versions()}
    margins = _compute_margins(held_out, by_family=scheme.is_extrapolation)
    trained_model = PairModel(
        model, features, hyperparameters, devices, report.scores, held_out, about, margins
    )
    if output is not None:
        trained_model.save(output, overwrite)
    return trained_model


def load_pair_model(model: PairModel | str | Path) -> PairModel:
    """Load a model of donor/acceptor pairs, and fit its regressor on the stored devices.

    Parameters
    ----------
    model
        A model directory, or a `PairModel`, which is returned unchanged.

    Returns
    -------
    PairModel
        The model.

    Raises
    ------
    InputError
        If the directory holds no model, a corrupt model, a model of single molecules, or one with a newer
        format.
    """
    if isinstance(model, PairModel):
        return model
    with open_manifest(Path(model)) as manifest:
        if manifest["model"] not in PAIR_MODEL_NAMES:
            raise InputError(
                f"{model} is a model of single molecules; "
                f"train a pair model with --model {PAIR_MODEL_NAMES[0]}"
            )
        device_fields = manifest["devices"]
        protocol = LabelProtocol(**device_fields["protocol"]) if device_fields.get("protocol") else None
        rows = pandas.DataFrame(device_fields["rows"])
        for column in (f"{side}_smiles" for side in SIDES):
            # The canonical SMILES may have changed with qcflow or RDKit since the model was saved.
            rows[column] = rows[column].map(
                {smiles: try_canonicalize_smiles(smiles)[0] or smiles for smiles in set(rows[column])}
            )
        devices = Devices(**device_fields | {"rows": rows, "protocol": protocol})
        held_out = pandas.DataFrame(manifest["held_out"])
        # Format 1 stores no margins; its intervals pool the residuals of all families.
        low, high = manifest.get("margins") or _compute_margins(held_out, by_family=False)
        pair_model = PairModel(
            manifest["model"],
            manifest["features"],
            manifest["hyperparameters"],
            devices,
            pandas.DataFrame(manifest["scores"]),
            held_out,
            manifest["about"],
            np.array([low, high], float),
        )
        _ = pair_model.regressor  # fit now, so that `open_manifest` reports corrupt data
        return pair_model


def _compute_margins(held_out: pandas.DataFrame, by_family: bool) -> np.ndarray:
    residuals = (held_out["measured"] - held_out["predicted"]).to_numpy()
    if len(residuals) < MIN_RESIDUAL_COUNT:
        return np.full(2, np.nan)
    return (
        compute_group_quantiles(residuals, held_out["family"].to_numpy())
        if by_family
        else compute_residual_quantiles(residuals)
    )
