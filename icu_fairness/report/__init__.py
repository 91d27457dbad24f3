"""Render a result as the HTML page, the model card, tables and text.

This package reads only results that have passed disclosure control, never patient rows.
"""
