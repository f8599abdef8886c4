"""Reading a transformers model: its family and update rule, where it runs, and the plan that is bound to it."""
