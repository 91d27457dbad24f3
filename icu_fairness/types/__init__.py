"""The types that pass between stages, and the small functions that several stages share."""
