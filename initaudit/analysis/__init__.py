"""From a model to facts about it: statistics, structure, state and signal propagation."""
