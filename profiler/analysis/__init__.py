"""Questions about a trace, each answered in one place so that all views agree. None needs PyTorch."""
