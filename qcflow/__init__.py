"""DFT reorganisation energies for organic semiconductors, from a list of SMILES."""

from qcflow.api import (
    cancel,
    check,
    export,
    import_dataset,
    remove,
    results,
    retry,
    run,
    status,
    submit,
    write_report,
)

__all__ = [
    "cancel",
    "check",
    "export",
    "import_dataset",
    "remove",
    "results",
    "retry",
    "run",
    "status",
    "submit",
    "write_report",
]
