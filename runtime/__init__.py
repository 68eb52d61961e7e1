"""Turn a model into a program, and run it on emulated cores."""
