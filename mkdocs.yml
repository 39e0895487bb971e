site_name: ouidecay_jax
site_description: Layer-wise adaptive weight decay for optax and Flax
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - installation.md
  - Guides:
      - recipes.md
      - models.md
      - auto.md
      - command.md
      - troubleshooting.md
  - Reference:
      - api.md
      - method.md
      - state.md
      - runs.md
  - Measurements:
      - evidence.md
      - cost.md
  - Project:
      - architecture.md
      - citation.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            show_source: false
