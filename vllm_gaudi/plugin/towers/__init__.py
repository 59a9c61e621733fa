"""Runs a vLLM model's image tower at as few sizes as its inputs allow.

A tower's kind is told from what the model's processor makes of three made-up images.
"""
