# Copy to .github/workflows/privacy.yml. It assumes a pandora-audit.toml, and a runner that has the model and the data.
name: Privacy audit

on:
  workflow_dispatch:
  push:
    # A run on a tag can read only the caches of that tag and of the default branch, so the branch must fill it.
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    env:
      PANDORA_AUDIT_CACHE: ${{ github.workspace }}/.privacy-cache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      # List pandora-audit in requirements.txt by the git URL of your copy.
      - run: pip install -r requirements.txt

      # The cache holds no text, but it shows whether a given text was audited, and any workflow of the repository
      # can read it, pull requests included. Keep it only in a private repository.
      - uses: actions/cache/restore@v4
        with:
          path: .privacy-cache
          key: privacy-${{ github.run_id }}
          restore-keys: privacy-

      - run: pytest --privacy-audit --privacy-report=privacy-report

      # Saved even when a gate fails, which is when the next run comes soonest.
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && github.event.repository.private && github.ref_type == 'branch' }}
        with:
          path: .privacy-cache
          key: privacy-${{ github.run_id }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: privacy-report
          path: privacy-report
