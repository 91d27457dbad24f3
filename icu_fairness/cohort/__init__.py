"""Merge the raw tables into one row per stay, validate it, and split it."""
