"""Turns hidden states into tokens, with the state that each request option needs.

Penalties and bad-word matches advance on the device, from each row's last token. A random draw picks a group of token
ids and then a token of that group, each by a race whose noise is hashed from the seed and the position. A request
without a seed gets one at admission, the same on every rank. All ranks hold the same logits, so they pick the same
token without talking.
"""
