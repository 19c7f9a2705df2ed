# ./run mkdocs build --strict writes the site to site/.
site_name: mmlppl
use_directory_urls: false  # so that the pages open from disk
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - Start:
      - first-analysis.md
      - coming-from.md
  - Declare:
      - models.md
      - Groups and smooths: groups.md
      - surfaces.md
      - Families: families.md
      - priors.md
  - Responses:
      - ratings.md
      - categories.md
      - zeros.md
      - survival.md
      - time.md
  - Ask:
      - Effects: effects.md
      - hypotheses.md
      - Critique and terms: critique.md
      - comparing.md
      - checking.md
      - evidence.md
  - Examples:
      - crossed-experiment.md
      - panel.md
      - meta-analysis.md
      - ab-test.md
      - dose-response.md
  - Work:
      - files.md
      - sharing.md
      - scale.md
  - Look up:
      - reference.md
      - chapters.md
      - methods.md
      - architecture.md
      - performance.md
      - limits.md
