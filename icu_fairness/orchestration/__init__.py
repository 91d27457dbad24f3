"""The only code that imports Dagster. An asset takes its inputs, calls one stage function, and attaches metadata."""
