site_name: jaxdiff
site_description: Right gradients for JAX
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - Start here: index.md
  - Tools: [safe.md, explain.md, watch.md, plan.md, placement.md, libraries.md]
  - Operations: [norms.md, masks.md, linalg.md, rules.md]
  - Solvers: [optimize.md, fixed_point.md]
  - Running: [sharding.md, testing.md, doctor.md]
  - Reference: [conventions.md, comparison.md, api.md, benchmarks.md, architecture.md]
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 4
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            line_length: 88
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
