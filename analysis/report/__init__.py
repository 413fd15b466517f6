"""The HTML views of a database, which `analysis report` saves and `analysis serve` keeps live."""
