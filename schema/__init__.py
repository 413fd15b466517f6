"""What the data is: records, ops, hardware, SQL tables, database access and outside formats."""
