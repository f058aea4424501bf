"""Training, calibration, persistence and prediction."""

__all__ = ["calibration", "domain", "estimators", "intervals", "model", "prediction", "trainer"]
