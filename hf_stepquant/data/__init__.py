"""From what a user calls data to token ids, or to prompts and answers."""
