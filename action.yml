name: specplan check
description: Fail when a model's design misses its targets for speculative decoding.

inputs:
  file:
    description: The design file.
    default: specplan.yaml
  baseline:
    description: A stored result that the design may not regress from.
    default: ""
  python-version:
    description: The Python that runs specplan, 3.11 or later. The job's own Python is left as it is.
    default: "3.12"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - name: Install specplan
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: '"$PYTHON" -m pip install --quiet --upgrade --target "$RUNNER_TEMP/specplan" "$GITHUB_ACTION_PATH"'

    # Inputs reach the shell as variables, so that they are never read as code.
    - name: Check the design
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PYTHONPATH: ${{ runner.temp }}/specplan
        DESIGN: ${{ inputs.file }}
        BASELINE: ${{ inputs.baseline }}
      run: |
        check() {
          "$PYTHON" -P -m specplan check --format "$1" ${BASELINE:+"--baseline=$BASELINE"} -- "$DESIGN"
        }
        check markdown >> "$GITHUB_STEP_SUMMARY" 2> /dev/null || true
        check github
