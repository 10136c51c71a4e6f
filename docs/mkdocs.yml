site_name: jboot
docs_dir: pages
site_dir: ../site
theme: {name: readthedocs, highlightjs: false}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options: {show_root_heading: true, show_source: false, heading_level: 3}
nav:
  - Getting started: index.md
  - Worked examples:
      - robust-analysis.md
      - two-curves.md
      - sklearn-metric.md
      - monte-carlo.md
  - any-statistic.md
  - choosing.md
  - methods.md
  - papers.md
  - gradients.md
  - large-runs.md
  - coming-from.md
  - benchmarks.md
  - accuracy.md
  - limits.md
  - reference.md
  - architecture.md
  - changelog.md
