"""Reading a head with one token, which gives the token's output and its update."""
