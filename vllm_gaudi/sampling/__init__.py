"""From hidden states to tokens, with the state that each request option needs."""
