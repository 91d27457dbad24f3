"""Generate the report's sentences from a result. `summary` assembles them; most other modules supply one section."""
