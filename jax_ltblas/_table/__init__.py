"""Stored choices: tuning tables, their file format, and the files that a process consults."""
