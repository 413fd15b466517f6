"""What all readers share: opening files, messy tables, cells, devices and the audit of odd rows."""
