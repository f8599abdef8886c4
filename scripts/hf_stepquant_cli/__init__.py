"""The `hf-stepquant` command. Each command imports hf_stepquant when it runs, since that takes seconds."""
