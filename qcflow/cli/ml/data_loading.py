"""The option groups that `train` and `evaluate` share, and the data and schemes that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from qcflow.cli.ml.option_groups import reject_options
from qcflow.cli.ml.options import PAIR_MODEL_NAMES, SCHEME_NAMES, RecipeFilter
from qcflow.cli.options import IdColumn, SmilesColumn
from qcflow.errors import InputError

if TYPE_CHECKING:
    from qcflow import ml

_PAIR_ONLY_OPTIONS = ("--descriptor", "--fingerprints", "--computed")
_SCHEME_ONLY_OPTIONS = ("--balanced", "--folds")
_MOLECULE_ONLY_OPTIONS = (
    *("--correlation", "--tuning-molecules", "--test-fraction", "--refit", "--mix-levels", "--keep-flagged"),
    *("--smiles-column", "--id-column"),
)


@dataclass(eq=False, repr=False)
class ValidationOptions:
    """Which rows are held out together. Each subclass declares its own `--scheme` option."""

    split: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="How rows are grouped for the split: random (by molecule), scaffold or group.",
        ),
    ] = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of groups; implies --split group.")
    ] = None
    families: Annotated[
        list[str] | None,
        Option(
            metavar="F",
            help="Tune and score on held-out families: a column, scaffold, random:N, acceptors, "
            "or NAME=SMARTS, which may be repeated.",
        ),
    ] = None
    scheme: str | list[str] | None = None
    balanced: Annotated[
        bool, Option("--balanced", help="In tuning, weight each family equally, not each row.")
    ] = False
    folds: Annotated[
        int,
        Option(min=2, metavar="N", help="With more than N families or rows, hold out several per fold."),
    ] = 10

    @property
    def family_definition(self) -> list[str] | str | None:
        """Under a scheme, the column of `--group` defines the families."""
        return self.families or self.group

    def build_scheme(self, scheme_name: str | None) -> "ml.Scheme":
        from qcflow import ml

        default_name = "logo" if self.family_definition else "loo-interpolation"
        return ml.Scheme(scheme_name or default_name, self.balanced, self.folds)


@dataclass(eq=False, repr=False)
class SingleSchemeOptions(ValidationOptions):
    """The validation options of `train`."""

    scheme: Annotated[str | None, Option(metavar="NAME", help=f"How to tune and score: {SCHEME_NAMES}.")] = (
        None
    )


@dataclass(eq=False, repr=False)
class MultiSchemeOptions(ValidationOptions):
    """The validation options of `evaluate`."""

    scheme: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Repeat for several, or all: {SCHEME_NAMES}.")
    ] = None


@dataclass(eq=False, repr=False)
class PairOptions:
    """The sources of a pair model's features."""

    descriptors: Annotated[
        list[str] | None,
        Option(
            "--descriptor",
            metavar="COLUMN",
            help="For pair models: a numeric column to use; may be repeated.",
        ),
    ] = None
    fingerprints: Annotated[
        Path | None, Option(metavar="TABLE", help="For pair models: stored fingerprints of the devices.")
    ] = None
    computed: Annotated[
        Path | None,
        Option(metavar="PROJECT", help="For pair models: read descriptors from this project, by SMILES."),
    ] = None


@dataclass(eq=False, repr=False)
class LabelOptions:
    """The options that disable checks on the labels."""

    mix_levels: Annotated[
        bool, Option("--mix-levels", help="Pool data of different or unstated levels of theory, or recipes.")
    ] = False
    keep_flagged: Annotated[
        bool, Option("--keep-flagged", help="Also train on values flagged as unreliable.")
    ] = False
    keep_outliers: Annotated[
        bool,
        Option("--keep-outliers", help="Accept labels that look like missing-value codes or another unit."),
    ] = False


@dataclass(eq=False, repr=False)
class TableOptions:
    """Which results and columns of a source are read."""

    recipe: RecipeFilter = None
    smiles_column: SmilesColumn = None
    id_column: IdColumn = None


@dataclass(eq=False, repr=False)
class DataLoader:
    """Loads molecules or devices as the options of one command specify."""

    targets: list[str]
    validation: ValidationOptions
    pair_options: PairOptions
    label_options: LabelOptions
    table_options: TableOptions
    seed: int

    def load_devices(self, paths: Sequence[Path]) -> "ml.Devices":
        from qcflow import ml

        if len(paths) > 1 or len(self.targets) > 1:
            raise InputError("a pair model takes one device table and one --target")
        return ml.load_devices(
            paths[0],
            self.targets[0],
            families=self.validation.family_definition,
            descriptors=self.pair_options.descriptors or (),
            fingerprints=self.pair_options.fingerprints,
            computed=self.pair_options.computed,
            recipe=self.table_options.recipe,
            keep_outliers=self.label_options.keep_outliers,
            seed=self.seed,
        )

    def load_molecules(self, paths: Sequence[Path], *, uses_scheme: bool) -> "ml.Dataset":
        from qcflow import ml

        return ml.load_data(
            paths,
            self.targets,
            group=None if uses_scheme else self.validation.group,
            families=self.validation.family_definition if uses_scheme else None,
            recipe=self.table_options.recipe,
            smiles_column=self.table_options.smiles_column,
            id_column=self.table_options.id_column,
            mix_levels=self.label_options.mix_levels,
            keep_flagged=self.label_options.keep_flagged,
            keep_outliers=self.label_options.keep_outliers,
            seed=self.seed,
        )


def validate_options(
    context: Context, model_names: Sequence[str], validation: ValidationOptions
) -> tuple[bool, bool]:
    """Reject options that would have no effect, and return `is_pair_model` and `uses_scheme`."""
    is_pair_model = any(name.startswith("pair-") for name in model_names)
    uses_scheme = is_pair_model or bool(validation.families or validation.scheme)
    if is_pair_model:
        reject_options(context, _MOLECULE_ONLY_OPTIONS, "does not apply to a pair model")
    else:
        reject_options(context, _PAIR_ONLY_OPTIONS, f"needs --model with one of {PAIR_MODEL_NAMES}")
    if uses_scheme:
        reject_options(
            context, ["--split"], "does not apply to a scheme; define the held-out rows with --families"
        )
    else:
        reject_options(context, _SCHEME_ONLY_OPTIONS, "needs --families or --scheme")
    if validation.families:
        reject_options(context, ["--group"], "and --families both define the held-out rows; pass only one")
    return is_pair_model, uses_scheme
