"""Makes images a source of a step's inputs. A video or a clip of audio counts as one too.

Their embeddings lie in one pool of fixed size. The step buffer gives each token a slot there, or 0, and the embedding's
graph selects between the image and the text. So every step runs the same graphs, with images or without. The tower runs
before the model, for each image that the step needs and the pool lacks.

Multi-axis positions are uploaded as shifts from the plain ones, so they hold under speculation too. Where attention is
two-way within an image, each query has a last visible position, and its tile lists blocks up to there.
"""
