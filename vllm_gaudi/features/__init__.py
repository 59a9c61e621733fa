"""Defines what a server may have beside plain generation. No feature imports another, or vLLM.

Each joins the runner as parts, a head, a source of tokens or a model. `plugin/features` builds those. Only sleep works
from outside, through `plugin/worker/sleep.py`.
"""
