"""`debug`: run a compiled program beside a full-precision reference, and explain where they part."""
