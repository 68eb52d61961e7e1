"""The sentences and labels that all views share, in a module for each kind of result.

These modules only put figures in words; `profiler.analysis` computes them. Each module names its functions alike:

- `verdict` returns the result's headline.
- `describe_...` returns the text for one part of the result, and `explain_...` gives the reason for it.
- `..._rows` returns the rows of a table, whose cells are already formatted.
"""
