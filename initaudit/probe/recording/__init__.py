"""Watches a model being built: every allocation and write, with the line that asked for it."""
