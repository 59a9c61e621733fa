"""Implements LongRoPE, whose models have one rotary table for short sequences and another for long ones.

transformers takes the short table until a sequence outgrows it, and then computes the whole sequence again with the
long one. vLLM takes the long one for every request once --max-model-len is above the switch, which changes all short
answers. Here a request's table follows from its length when it is admitted. The scheduler's rule `LongRope` has it
admitted again at the switch, and keeps the two sorts of blocks apart in the prefix cache.
"""
