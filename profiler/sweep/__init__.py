"""`sweep`: many set-ups of one model, ranked by cost."""
