"""The rule API, settings, and the engine that turns facts into findings."""
