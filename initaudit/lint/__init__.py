"""The rule API, and the engine that turns facts into findings."""
