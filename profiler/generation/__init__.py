"""The `generate` command: greedy decoding through compiled programs, plainly or with guesses that one pass checks."""
