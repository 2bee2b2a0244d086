"""What users store: settings files and baselines."""
