"""Tracing and running models: the only place for torch and onnxruntime."""
