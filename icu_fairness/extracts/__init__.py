"""Discover the extract files, read each as a raw table, and coerce its columns to the declared types."""
