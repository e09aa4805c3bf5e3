site_name: turnlog
theme: readthedocs
extra_css: [style.css]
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
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
  - How to:
      - approvals.md
      - guards.md
      - tenants.md
      - background.md
      - steps.md
      - handoffs.md
      - reconciling.md
      - documents.md
      - many-tools.md
      - testing.md
      - simulated-customer.md
      - replay.md
      - requests.md
      - privacy.md
      - deploying.md
      - deploy-check.md
      - recipes.md
  - Building an agent:
      - tools.md
      - mcp.md
      - models.md
      - ending-a-turn.md
      - waiting.md
      - middleware.md
      - events.md
      - citations.md
      - sub-agents.md
  - The harness:
      - harness.md
      - permissions.md
      - redaction.md
      - compaction.md
      - budgets.md
      - files-and-shell.md
      - skills-and-notes.md
  - Serving:
      - server.md
      - session-api.md
      - console.md
      - ai-sdk.md
      - copilotkit.md
      - ag-ui.md
      - a2a.md
      - aistio.md
  - Operating:
      - sessions.md
      - stores.md
      - temporal.md
      - observers.md
      - feed.md
      - search.md
      - cost.md
      - reports.md
      - feedback.md
  - Moving in:
      - importing.md
      - from-agentscope.md
  - Reference:
      - api.md
      - cli.md
      - guarantees.md
      - custom-store.md
      - log-format.md
      - fault-testing.md
      - performance.md
  - 中文:
      - zh/index.md
      - zh/tutorial.md
      - zh/ending-a-turn.md
      - zh/waiting.md
      - zh/events.md
