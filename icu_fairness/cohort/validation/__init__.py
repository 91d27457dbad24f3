"""Checks on the merged rows: the schema, blocking issues that stop an audit, and warnings."""
