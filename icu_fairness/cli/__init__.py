"""The `icu-fairness` command line: argument parsing, exit codes and terminal output."""
