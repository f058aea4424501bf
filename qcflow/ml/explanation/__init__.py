"""SHAP feature attribution and its plots."""

__all__ = ["attribution", "importance"]
