"""vLLM's recurrent layers, with a packed state."""
