"""Ingestion steps that need the workspace: fetching queries, temporary loads, and checks on deliveries."""
