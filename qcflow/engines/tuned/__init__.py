"""The fast CPU engine: PySCF's solvers on cached, screened, mixed-precision tensors."""
