"""Reports in a notebook."""

import html


def framed(page: str) -> str:
    """Put a report in a frame of its own, which keeps its style and scripts apart from the notebook's."""
    attributes = 'title="neuronscope report" sandbox="allow-scripts" style="width:100%;height:900px;border:0"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'
