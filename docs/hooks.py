"""For MkDocs: small repairs to the pages that it builds."""

import re


def on_page_content(html, **_):
    # GitHub needs a bar in a table's code to be escaped, and Python-Markdown would show the backslash.
    html = re.sub(r"<td\b.*?</td>", lambda cell: cell[0].replace(r"\|", "|"), html, flags=re.DOTALL)
    # mkdocstrings puts a dash after a type even where no description follows.
    return re.sub(r'–\s*<div class="doc-md-description">\s*</div>', "", html)
