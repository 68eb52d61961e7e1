"""The sentences and labels that all views share, in a module for each kind of result."""
