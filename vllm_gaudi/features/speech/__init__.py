"""Serves an encoder of one fixed size, and a decoder that attends to its states: Whisper.

A request's clip is encoded in its first step. Each decoder layer then keeps keys and values of those states in the
request's row, as a state layer keeps its state. They all have one length and are never shared, so blocks would gain
nothing. Attention to them hides behind the opaque op, so its sizes do not multiply a layer's.
"""
