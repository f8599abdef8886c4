"""What importing hf_stepquant adds to transformers: the cache's name in `generate`, and plans in saved models."""
