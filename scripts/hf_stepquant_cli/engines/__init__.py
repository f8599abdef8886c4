"""What the commands need to know of the servers that they plan for or start."""
