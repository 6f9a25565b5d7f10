site_name: patchstudy
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from a folder, with no server
exclude_docs: /site/
hooks: [docs/site/hooks.py]
plugins: [search, offline]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Start: start.md
  - Contents: README.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/where.md
      - guides/needed.md
      - guides/through.md
      - guides/units.md
      - guides/attention.md
      - guides/measure.md
      - guides/reading-times.md
      - guides/large-model.md
  - Gallery:
      - gallery/wang.md
      - gallery/hanna.md
      - gallery/meng.md
      - gallery/geva.md
      - gallery/vig.md
      - gallery/olsson.md
  - Reference:
      - Commands and flags: commands.md
      - Python API: api.md
      - python.md
      - glossary.md
      - What to ask:
          - pairs.md
          - interventions.md
          - outcomes.md
          - attention.md
          - circuits.md
          - units.md
          - subspaces.md
          - surprisal.md
          - text.md
      - Evidence and results:
          - runs.md
          - statistics.md
          - results.md
          - paper.md
          - compare.md
      - Models and machines:
          - models.md
          - Architectures: architectures.md
          - precision.md
          - remote.md
          - engine.md
      - Protocols:
          - v4.md
          - address.md
          - studies.md
  - Project:
      - changelog.md
      - contributing.md
