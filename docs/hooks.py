"""For MkDocs: the README is the first page, and the files that pages link to join the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def readme():
    """With its links as they would be written in `docs/`."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.sub(r"\]\((?!https?:|#)", "](../", text).replace("](../docs/", "](")


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=readme()))
    linked = {
        x for page in files.documentation_pages() for x in OUTSIDE.findall(page.content_string)
    }
    for path in linked - {"README.md"}:
        # As text, so that a browser shows it.
        files.append(File.generated(config, f"{path}.txt", abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(r"](\1.txt", markdown.replace("](../README.md", "](index.md"))
