"""The `evaluate` command: model comparison on one test set, or by leave-one-family-out validation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from qcflow.cli.ml.data_loading import (
    DataLoader,
    LabelOptions,
    MultiSchemeOptions,
    PairOptions,
    TableOptions,
    validate_options,
)
from qcflow.cli.ml.option_groups import expand_option_groups, reject_options
from qcflow.cli.ml.options import (
    FEATURE_NAMES,
    MODEL_NAMES,
    PAIR_MODEL_NAMES,
    DataPaths,
    Seed,
    Targets,
    TestFraction,
    TuningOptions,
    open_executor,
)
from qcflow.cli.ml.output import MAX_PRINTED_ROWS, print_dataframe, print_extrapolation
from qcflow.cli.options import Workers
from qcflow.cli.output import print_line


@dataclass(eq=False, repr=False)
class SamplingOptions:
    """The training set sizes to compare."""

    subsample: Annotated[int | None, Option(min=1, metavar="N", help="Use only N of the molecules.")] = None
    curve: Annotated[
        bool, Option("--curve", help="Also train on nested samples; with --families, on random groups.")
    ] = False
    augmentation_paths: Annotated[
        list[Path] | None,
        Option("--augment", metavar="DATA", help="Also train with nested samples of DATA added."),
    ] = None
    sizes: Annotated[
        list[int] | None,
        Option("--size", min=1, metavar="N", help="Molecules, or groups, at a point of a curve; repeatable."),
    ] = None


@expand_option_groups
def evaluate_models(
    context: Context,
    *,
    data_paths: DataPaths,
    targets: Targets,
    output_directory: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIRECTORY",
            help="For the tables, plots and cached fits. Default: evaluation; extrapolation for a scheme.",
        ),
    ] = None,
    model_names: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help=f"Repeat for several, or all: {MODEL_NAMES}. Default: default, linear. "
            f"For a device table: {PAIR_MODEL_NAMES}.",
        ),
    ] = None,
    features: Annotated[
        list[str] | None, Option(metavar="SET", help=f"Repeat for several, or all: {FEATURE_NAMES}.")
    ] = None,
    tuning: TuningOptions,
    validation: MultiSchemeOptions,
    pair_options: PairOptions,
    test_fraction: TestFraction = 0.2,
    sampling: SamplingOptions,
    seed: Seed = 0,
    label_options: LabelOptions,
    table_options: TableOptions,
    workers: Workers = None,
) -> None:
    """Compare models, feature sets and training set sizes on one fixed test set, or on held-out families.

    Completed fits are cached, so the same command resumes after an interruption.
    """
    from qcflow import ml

    is_pair_model, uses_scheme = validate_options(context, model_names or (), validation)
    if not (sampling.curve or sampling.augmentation_paths):
        reject_options(context, ["--size"], "needs --curve or --augment")
    loader = DataLoader(targets, validation, pair_options, label_options, table_options, seed)
    if uses_scheme:
        reject_options(context, ["--test-fraction", "--subsample", "--augment"], "does not apply to a scheme")
        scheme_names = [
            name
            for requested_name in validation.scheme or [""]
            for name in (ml.SCHEMES if requested_name == "all" else [requested_name])
        ]
        output_directory = output_directory or Path("extrapolation")
        with open_executor(workers) as executor:
            extrapolation = ml.extrapolate(
                loader.load_devices(data_paths)
                if is_pair_model
                else loader.load_molecules(data_paths, uses_scheme=True),
                output_directory,
                models=model_names or (),
                features=features or (),
                schemes=[validation.build_scheme(name) for name in scheme_names],
                trials=tuning.trials,
                tuning_molecules=tuning.tuning_molecules,
                curve=sampling.curve,
                groups=sampling.sizes or (),
                seed=seed,
                executor=executor,
            )
        print_extrapolation(extrapolation)
        print_line(f"Wrote the tables to {output_directory}.")
        return

    output_directory = output_directory or Path("evaluation")
    augmentation_paths = sampling.augmentation_paths
    with open_executor(workers) as executor:
        evaluation = ml.evaluate(
            loader.load_molecules(data_paths, uses_scheme=False),
            output=output_directory,
            models=model_names or ("default", "linear"),
            features=features or (),
            search=ml.Search(tuning.trials or 0, tuning.tuning_molecules),
            split=validation.split,
            test_fraction=test_fraction,
            subsample=sampling.subsample,
            curve=sampling.curve,
            augment=loader.load_molecules(augmentation_paths, uses_scheme=False)
            if augmentation_paths
            else None,
            sizes=sampling.sizes or (),
            mix_levels=label_options.mix_levels,
            seed=seed,
            executor=executor,
        )
    grid = evaluation.grid.sort_values(["target", "mae"])
    is_printed = (grid.groupby("target").cumcount() < MAX_PRINTED_ROWS) | (grid["model"] == "mean baseline")
    print_dataframe(
        grid[is_printed | (grid["error"] != "")][
            ["target", "model", "features", "test_rows", "mae", "rmse", "r2", "error"]
        ]
    )
    print_line(f"Mean Tversky similarity: {evaluation.diversity['mean_tversky'].mean():.3f}")
    print_line(f"Wrote the tables and plots to {output_directory}.")
