name: initaudit
description: Audit the weight initialization of model files, and annotate the pull request.
branding:
  icon: activity
  color: blue

inputs:
  paths:
    description: Model files, or folders to search, one on each line.
    default: "."
  args:
    description: More options, separated by spaces, such as "--fail-on error".
    default: ""
  output-format:
    description: text, json, sarif, github, markdown, junit or html.
    default: github
  output-file:
    description: Where the report goes, if not to the log.
    default: ""

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install initaudit
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/initaudit"
        "$RUNNER_TEMP/initaudit/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - name: Audit
      shell: bash
      # Inputs arrive as variables, so that the shell never reads them as code.
      env:
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        OUTPUT_FORMAT: ${{ inputs.output-format }}
        OUTPUT_FILE: ${{ inputs.output-file }}
      run: |
        set -f
        arguments=(--output-format "$OUTPUT_FORMAT" $ARGS)
        if [ -n "$OUTPUT_FILE" ]; then arguments+=(--output-file "$OUTPUT_FILE"); fi
        IFS=$'\n'
        "$RUNNER_TEMP/initaudit/bin/initaudit" "${arguments[@]}" -- $PATHS
