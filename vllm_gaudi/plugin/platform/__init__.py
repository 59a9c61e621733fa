"""Defines what is settled before any worker starts: the device, the environment, and what is refused."""
