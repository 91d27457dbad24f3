"""The Dagster assets. Each wraps one function of pipeline/stages.py; graph.py assembles them."""
