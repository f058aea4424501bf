"""The `train` command, which fits and saves a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from qcflow.cli.ml.data_loading import (
    DataLoader,
    LabelOptions,
    PairOptions,
    SingleSchemeOptions,
    TableOptions,
    validate_options,
)
from qcflow.cli.ml.option_groups import expand_option_groups
from qcflow.cli.ml.options import (
    FEATURE_NAMES,
    MODEL_NAMES,
    PAIR_MODEL_NAMES,
    DataPaths,
    Overwrite,
    Seed,
    Targets,
    TestFraction,
    TuningOptions,
    open_executor,
    parse_hyperparameters,
)
from qcflow.cli.ml.output import print_dataframe, print_pooled_scores
from qcflow.cli.options import Workers
from qcflow.cli.output import print_line


@dataclass(eq=False, repr=False)
class ModelOptions:
    """The model to fit, with its features and fixed hyperparameters."""

    model_name: Annotated[
        str,
        Option(
            "--model", metavar="NAME", help=f"One of: {MODEL_NAMES}. For a device table: {PAIR_MODEL_NAMES}."
        ),
    ] = "default"
    features: Annotated[str | None, Option(metavar="SET", help=f"{FEATURE_NAMES}.")] = None
    param_assignments: Annotated[
        list[str] | None,
        Option("--param", metavar="NAME=NUMBER", help="Fix a hyperparameter; may be repeated."),
    ] = None
    correlation: Annotated[
        float | None, Option(metavar="R", help="Drop one of two features with |r| above this; 1 keeps all.")
    ] = None


@expand_option_groups
def train_model(
    context: Context,
    *,
    data_paths: DataPaths,
    targets: Targets,
    output_directory: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The directory to save the model in.")
    ],
    model_options: ModelOptions,
    tuning: TuningOptions,
    validation: SingleSchemeOptions,
    pair_options: PairOptions,
    test_fraction: TestFraction = 0.2,
    refit: Annotated[bool, Option(help="After scoring, refit on all rows.")] = True,
    seed: Seed = 0,
    label_options: LabelOptions,
    overwrite: Overwrite = False,
    table_options: TableOptions,
    workers: Workers = None,
) -> None:
    """Fit a model to projects or tables, and score it on held-out rows."""
    from qcflow import ml

    is_pair_model, uses_scheme = validate_options(context, [model_options.model_name], validation)
    params = parse_hyperparameters(model_options.param_assignments or [])
    scheme = validation.build_scheme(validation.scheme) if uses_scheme else None
    loader = DataLoader(targets, validation, pair_options, label_options, table_options, seed)
    with open_executor(workers) as executor:
        if is_pair_model:
            scores = ml.train_pairs(
                loader.load_devices(data_paths),
                output_directory,
                model=model_options.model_name,
                features=model_options.features,
                params=params,
                scheme=scheme,
                trials=tuning.trials,
                seed=seed,
                overwrite=overwrite,
                executor=executor,
            ).scores
        else:
            trial_count = ml.Search.trials if tuning.trials is None else tuning.trials
            scores = ml.train(
                loader.load_molecules(data_paths, uses_scheme=uses_scheme),
                output=output_directory,
                model=model_options.model_name,
                features=model_options.features,
                params=params,
                correlation=model_options.correlation,
                search=ml.Search(trial_count, tuning.tuning_molecules),
                split=validation.split,
                scheme=scheme,
                test_fraction=test_fraction,
                refit=refit,
                seed=seed,
                overwrite=overwrite,
                executor=executor,
            ).scores
    print_scores = print_pooled_scores if is_pair_model else print_dataframe
    print_scores(scores)
    print_line(f"Saved the model in {output_directory}.")
