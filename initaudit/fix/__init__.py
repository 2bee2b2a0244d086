"""Repairs: schemes, the plan, and applying it."""
