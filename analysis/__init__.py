"""From the database to oracle tables, selectors and reports."""
