"""State layers: a short convolution, and often a recurrence, whose state a request keeps in its row."""
