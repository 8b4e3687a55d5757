"""A hook for MkDocs: the README is the manual's home page, and the changelog one of its pages."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (Path(config.docs_dir).parent / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files
