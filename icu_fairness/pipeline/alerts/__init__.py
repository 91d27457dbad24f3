"""Alerts on breaches and failures: their text, their destinations, and delivery with retries."""
