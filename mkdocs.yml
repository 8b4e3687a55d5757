site_name: regraft
strict: true

# The site opens from a folder, with no server and no network. MkDocs' search would need a server.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [build/manual.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - guide.md
      - lessons.md
  - The widget:
      - Using it: widget.md
      - What it shows: seeing.md
      - Where it runs: hosts.md
  - Models:
      - editing.md
      - repair.md
      - shrinking.md
      - Layer types: layers.md
      - blocks.md
      - hub.md
      - subclassed.md
      - training.md
      - Undo and checkpoints: versions.md
      - Transfer and sync: transfer.md
      - script.md
      - devices.md
  - File formats and limits:
      - reading.md
      - export.md
      - workspace.md
  - Reference:
      - api.md
      - cli.md
      - performance.md
      - architecture.md
      - Changes: CHANGELOG.md

exclude_docs: |
  build/*.py
  __pycache__/
hooks: [docs/build/home.py]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/build/traits.py]
            members: false
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            docstring_section_style: list
