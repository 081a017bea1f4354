"""Names under which the readers of run folders, the tables, plots and report are public."""
