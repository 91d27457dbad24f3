"""The `init` command: draft study.toml from the extracts.

It infers a setting only where a wrong inference would be obvious to the user, and writes TODO otherwise.
"""
