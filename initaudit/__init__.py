"""A linter for neural-network weight initialization."""
