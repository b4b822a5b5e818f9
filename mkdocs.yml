site_name: c2st_jax
site_description: Two-sample tests in JAX, with power studies in seconds
docs_dir: build/docs  # `make docs` gathers the README, the changelog, docs/ and the executed notebooks there
site_dir: build/site
use_directory_urls: false  # so that the site also opens as files

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [docs/site/style.css]
exclude_docs: |
  *.j2
  *.py*

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            extensions: [docs/site/written_types.py]
            filters: ["!^_", "^__call__$"]
            force_inspection: true  # `pytree` makes the classes' signatures at run time
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - Quick start: notebooks/quickstart.md
      - docs/coming-from.md
      - CHANGELOG.md
  - Test:
      - docs/choosing.md
      - docs/data.md
      - docs/designs.md
      - docs/methods.md
      - docs/default-test.md
      - docs/modern-tests.md
      - docs/command-line.md
      - docs/files.md
  - Explain:
      - docs/explaining.md
      - Size and drift: docs/drift.md
      - docs/monitor.md
      - "Notebook: a drift check": notebooks/drift.md
  - Study:
      - docs/studies.md
      - "Notebook: a power study": notebooks/power_study.md
      - "Notebook: a sweep": notebooks/sweep.md
      - docs/sample-size.md
      - docs/checkpoints.md
  - Go faster:
      - docs/performance.md
      - docs/accelerators.md
      - docs/clusters.md
  - Benchmark:
      - docs/extending.md
      - docs/benchmarks.md
      - "Notebook: a new statistic": notebooks/benchmark.md
  - Apply:
      - docs/independence.md
      - "Notebook: independence": notebooks/independence.md
      - docs/posteriors.md
      - "Notebook: a posterior": notebooks/posterior_check.md
      - docs/generative-models.md
      - "Notebook: generative models": notebooks/generative_models.md
      - docs/cause-and-effect.md
      - "Notebook: cause and effect": notebooks/cause_effect.md
  - Reference:
      - docs/reference/tests.md
      - docs/reference/methods.md
      - docs/reference/studies.md
      - docs/reference/problems.md
      - docs/reference/applications.md
      - docs/reference/extending.md
      - docs/limits.md
      - docs/formats.md
      - docs/architecture.md
  - Evidence:
      - docs/evidence/README.md
      - docs/evidence/level.md
      - docs/evidence/leaderboard.md
      - docs/evidence/auto.md
      - docs/evidence/power.md
      - docs/evidence/papers.md
      - docs/evidence/modern.md
      - docs/evidence/applications.md
      - docs/evidence/streams.md
      - docs/evidence/speed.md
      - docs/evidence/scale.md
