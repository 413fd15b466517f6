"""Writing to the database: measurements in, results and standings kept current."""
