"""Repairs as data: their values, their source code and their description."""
