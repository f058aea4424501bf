"""The project directory: records, checkpoints, tables and exports."""
