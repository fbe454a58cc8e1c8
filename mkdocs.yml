site_name: jaxdiff
theme:
  name: material
nav:
  - index.md
  - norms.md
  - masks.md
  - placement.md
  - optimize.md
  - fixed_point.md
  - rules.md
  - testing.md
  - doctor.md
  - benchmarks.md
markdown_extensions:
  - pymdownx.superfences
  - tables
