"""Compiling functions once for all buckets, and launching them with little host time."""
