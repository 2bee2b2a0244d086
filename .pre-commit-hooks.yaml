- id: initaudit
  name: initaudit
  description: Audit the weight initialization of changed model files. Installs without torch.
  entry: initaudit --skip-non-models
  language: python
  # By name, since `types: [binary]` would pass over a Git LFS pointer in silence.
  files: '(?i)(\.(pt|pt2|ptl|pth|pth?\.tar|jit|torchscript|bin|ckpt|safetensors|onnx|onnx[._]data|distcp)|\.(safetensors|bin)\.index\.json)$'
  require_serial: true

- id: initaudit-models
  name: initaudit (declared models)
  description: Build and audit the models that the settings name, in the project's own environment.
  entry: initaudit --declared-models
  language: system
  files: '\.py$|(^|/)(pyproject|\.?initaudit)\.toml$'
  pass_filenames: false
  require_serial: true
