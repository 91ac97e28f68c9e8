project:
  output-dir: _docs

website:
  title: "that_nlp_library"
  site-url: "/"
  description: "Labelled text to transformer batches: one declaration, in memory, streaming or on Ray"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
