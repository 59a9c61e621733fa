"""Defines a Gaudi card or the CPU, and the choice between them."""
