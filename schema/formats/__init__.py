"""One module per outside file format."""
