"""Follows a model into training: in a plain loop, under Lightning or the transformers Trainer."""
