"""Model registry, fitting, and serializable predictors."""

__all__ = ["config", "ensemble", "gaussian_process", "predictors", "registry", "serialization"]
