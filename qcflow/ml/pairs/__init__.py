"""Solar cells: models of donor/acceptor pairs, and screening acceptors with them."""

__all__ = ["devices", "evaluator", "model", "regressor", "screening"]
