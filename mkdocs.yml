site_name: cvmc
site_description: The same Monte Carlo accuracy from far fewer draws, with an interval that covers.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, tables, toc]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false }
            filters: ["!^_", "!^(cells|notes|require_affordable)$"]
            inherited_members: true
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides:
      - estimate.md
      - statistics.md
      - command.md
      - estimated-means.md
      - simulation.md
      - expect.md
      - mcmc.md
      - stein.md
      - gradients.md
      - gradient-audit.md
      - latent.md
      - multifidelity.md
      - survey.md
      - experiments.md
      - prediction-powered.md
      - pricing.md
      - compare.md
      - plots.md
  - Background:
      - controls.md
      - error-bar.md
      - from-zvcv.md
  - Reference:
      - findings.md
      - limits.md
      - api.md
      - commands.md
      - architecture.md
  - Benchmarks:
      - benchmarks/speed.md
      - benchmarks/calibration.md
      - benchmarks/statistics.md
      - benchmarks/simulation.md
      - benchmarks/mcmc.md
      - benchmarks/posterior.md
      - benchmarks/expect.md
      - benchmarks/gradients.md
      - benchmarks/latent.md
      - benchmarks/multifidelity.md
      - benchmarks/experiments.md
