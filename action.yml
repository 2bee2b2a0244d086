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
    description: Where the report goes, if not to the log, such as $GITHUB_STEP_SUMMARY.
    default: ""

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false # later steps of the job keep their own Python
    # On a self-hosted runner, that Python finds its library only through LD_LIBRARY_PATH.
    - name: Install initaudit
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/initaudit"
        "$RUNNER_TEMP/initaudit/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - name: Audit
      shell: bash
      # Inputs arrive as variables, so that the shell never reads them as code.
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        OUTPUT_FORMAT: ${{ inputs.output-format }}
        OUTPUT_FILE: ${{ inputs.output-file }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        # GitHub expands no variables in an input, so a path's leading $NAME is looked up here.
        add() {
          local pattern='^\$\{?([A-Za-z_][A-Za-z0-9_]*)\}?(/.*)?$' name
          if [[ $1 =~ $pattern ]] && name=${BASH_REMATCH[1]} && [ -n "${!name-}" ]; then
            arguments+=("${!name}${BASH_REMATCH[2]}")
          else
            arguments+=("$1")
          fi
        }
        arguments=(--output-format "$OUTPUT_FORMAT")
        set -f
        for word in $ARGS; do add "$word"; done
        if [ -n "$OUTPUT_FILE" ]; then add --output-file && add "$OUTPUT_FILE"; fi
        add --
        IFS=$'\n'
        for path in $PATHS; do add "$path"; done
        "$RUNNER_TEMP/initaudit/bin/initaudit" "${arguments[@]}"
