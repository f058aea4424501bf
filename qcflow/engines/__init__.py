"""Electronic-structure engines: energies, gradients, orbitals and excitations at a geometry and charge."""
