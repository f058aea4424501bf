"""Reading, validation and 3D embedding of molecules."""
