project:
  type: website
  # The notebooks of core/ and bench/ are read in the source; inside/ has one page for each package.
  render: [index.ipynb, benchmarks.ipynb, changelog.md, api/, guide/, tutorials/, inside/]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1000px
      margin-width: 200px
    format-links: false

filters: [links.lua, signatures.lua]

website:
  title: that_nlp_library
  search: true
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - text: Home
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/finetune.ipynb
          - tutorials/entities.ipynb
          - tutorials/answers.ipynb
          - tutorials/summaries.ipynb
          - tutorials/instructions.ipynb
          - tutorials/preferences.ipynb
          - tutorials/training.ipynb
          - tutorials/vietnamese.ipynb
          - tutorials/migrating.ipynb
      - section: Guide
        contents:
          - guide/recipes.ipynb
          - guide/files.ipynb
          - guide/labels.ipynb
          - guide/annotations.ipynb
          - guide/chats.ipynb
          - guide/retrieval.ipynb
          - guide/custom_task.ipynb
          - guide/decontamination.ipynb
          - guide/saving.ipynb
          - guide/cluster.ipynb
          - guide/torchtext.ipynb
          - guide/augmentation_experiment.ipynb
          - benchmarks.ipynb
          - guide/limits.ipynb
          - changelog.md
      - section: API reference
        contents:
          - api/text_main.ipynb
          - api/text_main_streaming.ipynb
          - api/tasks.ipynb
          - api/filters.ipynb
          - api/loader.ipynb
          - api/training.ipynb
          - api/scores.ipynb
          - api/text_transformation.ipynb
          - api/text_augmentation.ipynb
          - api/files.ipynb
          - api/report.ipynb
          - api/errors.ipynb
          - api/glue.ipynb
          - api/vocab.ipynb
          - api/cli.ipynb
          - api/distributed.ipynb
          - api/benchmark.ipynb
      - section: Contributing
        contents:
          - guide/architecture.ipynb
          - section: Inner packages
            contents:
              - auto: inside/*

metadata-files: [nbdev.yml]
