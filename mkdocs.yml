site_name: fewlabel
site_description: A folder of images and fifty labels become a classifier
theme:
  name: material
  font: false # they would come from a CDN
  features: [content.code.copy, navigation.footer, navigation.expand, toc.integrate]
plugins: [search, offline]
hooks: [docs/theme/tables.py]
exclude_docs: |
  *.py
  __pycache__
extra_css: [theme/tables.css]
extra:
  polyfills: [theme/iframe-worker.js]
markdown_extensions: [pymdownx.superfences]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - First steps: index.md
  - A worked example: example.md
  - Your own data: inputs.md
  - Scenes and slides: scenes.md
  - Labelling: labelling.md
  - Several labels an image: multi-label.md
  - Small faults: inspection.md
  - How far to trust a model: trust.md
  - The report: report.md
  - Using and exporting a model: using.md
  - How fit works: fit.md
  - Large runs:
      - Long runs: long-runs.md
      - Clusters: clusters.md
  - The papers:
      - Methods: methods.md
      - Recipes: recipes.md
      - Evaluation and studies: research.md
      - Their experiments: papers.md
  - Performance: performance.md
  - Models and formats: formats.md
  - Commands and API: api.md
  - Architecture: architecture.md
