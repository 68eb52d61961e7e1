"""The graph that every front end produces and every pass rewrites."""
