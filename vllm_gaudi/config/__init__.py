"""Defines what operators can set: environment variables and bucket files."""
