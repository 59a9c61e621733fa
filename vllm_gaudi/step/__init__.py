"""Defines what the stages share: the values, sizes and upload of one step."""
