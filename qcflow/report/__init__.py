"""One self-contained web page about a project or a model."""
