"""Cross-validation schemes and hyperparameter search."""

__all__ = ["differential_evolution", "optuna_search", "out_of_fold", "schemes"]
