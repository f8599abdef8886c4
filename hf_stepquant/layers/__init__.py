"""The layers of a cache, and how a model's calls reach a packed one."""
