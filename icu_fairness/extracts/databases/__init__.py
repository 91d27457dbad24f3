"""Tables that are database queries: validate them, run them read-only, and store their rows as Parquet."""
