"""A fake of the GPU4PySCF 1.9 API that qcflow uses, implemented with PySCF on the CPU."""
