"""Moves pages of the KV cache between the device and the host.

Pages travel in *pieces* of a few fixed sizes. The device works in order, so a piece that is launched after a step sees
what that step wrote, and a step that is launched after a piece sees what that piece brought. A thread waits for the
copies and does the host's own copying, so no step waits for either.
"""
