"""Calibrating a model in vLLM. `driver` gives the workers one prompt at a time, and a job to do as they read it."""
