"""Writing the oracle in the formats that runtimes and other tools read."""
