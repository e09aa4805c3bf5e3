site_name: turnlog
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            inherited_members: true
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - Start: index.md
  - Turns:
      - ending-a-turn.md
      - waiting.md
      - approvals.md
      - guards.md
      - background.md
      - steps.md
      - reconciling.md
      - handoffs.md
      - tools.md
      - mcp.md
      - middleware.md
      - events.md
      - models.md
      - citations.md
      - sub-agents.md
      - testing.md
      - requests.md
      - replay.md
      - deploy-check.md
  - The harness:
      - harness.md
      - permissions.md
      - redaction.md
      - compaction.md
      - files-and-shell.md
      - skills-and-notes.md
  - Deployment:
      - sessions.md
      - stores.md
      - temporal.md
      - server.md
      - console.md
      - ag-ui.md
      - copilotkit.md
      - ai-sdk.md
      - a2a.md
      - aistio.md
      - recipes.md
      - observers.md
      - feed.md
      - tenants.md
      - search.md
      - cli.md
  - Running a business:
      - cost.md
      - reports.md
      - budgets.md
      - feedback.md
      - privacy.md
  - Moving in:
      - importing.md
      - from-agentscope.md
  - Reference:
      - glossary.md
      - guarantees.md
      - log-format.md
      - performance.md
      - api.md
  - 中文:
      - zh/index.md
      - zh/ending-a-turn.md
      - zh/waiting.md
      - zh/events.md
