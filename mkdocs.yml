site_name: fewlabel
site_description: A folder of images and fifty labels become a classifier
theme:
  name: material
  font: false # they would come from a CDN
  features: [content.code.copy, navigation.footer, navigation.expand, toc.integrate]
plugins:
  - search:
      separator: '[\s\-\[\](){},:;=|"]+' # so that [--random] holds the word random
  - offline
hooks: [docs/theme/tables.py]
exclude_docs: |
  *.py
  __pycache__
extra_css: [theme/tables.css]
extra_javascript: [theme/search-options.js]
extra:
  polyfills: [theme/iframe-worker.js]
markdown_extensions: [pymdownx.superfences]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - First steps: index.md
  - Everyday work:
      - Labelling: labelling.md
      - Several labels an image: multi-label.md
      - How far to trust a model: trust.md
      - The report: report.md
      - Using a model: using.md
  - Guides:
      - Inspecting parts: inspection.md
      - Microscopy: microscopy.md
      - Maps: scenes.md
      - Research: research.md
  - Reference:
      - Commands and API: api.md
      - Images and labels: inputs.md
      - Models and formats: formats.md
      - Recipes: recipes.md
      - Long runs: long-runs.md
  - Glossary: glossary.md
  - Methods:
      - How fit works: fit.md
      - Performance: performance.md
      - The papers' experiments: papers.md
      - Architecture: architecture.md
