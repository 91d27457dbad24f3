"""Write a fitted model as SQL or JSON, for a hospital to deploy."""
