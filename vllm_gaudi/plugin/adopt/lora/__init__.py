"""Gives a model's layers room for adapters, and finds what adapters call them."""
