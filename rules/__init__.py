"""One defect per file. Each docstring is the manual page, and its examples run as tests."""
