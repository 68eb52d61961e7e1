"""Questions about a trace, each answered in one place so that all views agree.

The answers are data, which the views put in words or draw. Nothing here needs PyTorch.
"""
