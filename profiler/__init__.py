"""Ask a trace questions, and run experiments."""
