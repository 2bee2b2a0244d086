"""Model files, read into a ``Model`` and written back, without torch or running their code."""
