"""Images as a source of a step's inputs. No vLLM is imported here."""
