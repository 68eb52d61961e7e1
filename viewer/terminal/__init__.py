"""Results as they are printed in the terminal."""
