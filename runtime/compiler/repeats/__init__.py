"""Compile a model's repeated layers once.

`finding.py` finds a run of layers that differ only in their buffers and names, and leaves most of them out. The passes
compile that short graph, and `copying.py` puts the missing kernels back as copies of those of one layer. Both compare
layers by their `forms.py`. Wherever a comparison fails, the whole graph is compiled instead, with the same result.

A pass that counts over the whole graph must weigh each node by its `Copies`.
"""
