"""What every reader yields: lazy tensors and an op graph, free of any file format."""
