"""Implements attention of encoders. Each text is whole within one step, so nothing is kept between steps."""
