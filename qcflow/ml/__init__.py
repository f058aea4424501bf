"""Machine learning on molecules: train, predict, evaluate, explain and screen. It needs the `ml` extra."""
# ruff: noqa: E402

from qcflow.ml.utils.extras import require_extra

require_extra("ml", "machine learning")

from qcflow.ml.data.dataset import Dataset, load_data
from qcflow.ml.data.splits import MoleculeKFold
from qcflow.ml.evaluation.holdout import Evaluation, evaluate
from qcflow.ml.evaluation.nested_cv import Extrapolation
from qcflow.ml.explanation.importance import explain
from qcflow.ml.extrapolation import extrapolate
from qcflow.ml.features.correlation import CorrelationFilter
from qcflow.ml.model_selection.differential_evolution import FamilySearchCV
from qcflow.ml.model_selection.optuna_search import Search
from qcflow.ml.model_selection.schemes import SCHEMES, LeaveOneFamilyOut, Scheme
from qcflow.ml.pairs.devices import Devices, load_devices
from qcflow.ml.pairs.model import PairModel, load_pair_model, train_pairs
from qcflow.ml.pairs.regressor import PairRegressor
from qcflow.ml.pairs.screening import screen
from qcflow.ml.training.estimators import Featuriser, MoleculeRegressor
from qcflow.ml.training.model import Model, load_model
from qcflow.ml.training.prediction import predict, predict_to_csv
from qcflow.ml.training.trainer import train

__all__ = [
    "SCHEMES",
    "CorrelationFilter",
    "Dataset",
    "Devices",
    "Evaluation",
    "Extrapolation",
    "FamilySearchCV",
    "Featuriser",
    "LeaveOneFamilyOut",
    "Model",
    "MoleculeKFold",
    "MoleculeRegressor",
    "PairModel",
    "PairRegressor",
    "Scheme",
    "Search",
    "evaluate",
    "explain",
    "extrapolate",
    "load_data",
    "load_devices",
    "load_model",
    "load_pair_model",
    "predict",
    "predict_to_csv",
    "screen",
    "train",
    "train_pairs",
]
