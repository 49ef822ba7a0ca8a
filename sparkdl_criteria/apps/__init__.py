"""Whole jobs, from files to a stored model."""
