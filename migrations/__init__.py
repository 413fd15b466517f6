"""Alembic revisions. They own the tables and views, and import no project code."""
