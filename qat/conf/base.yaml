# A run manages its own folder, so Hydra writes nothing but a sweep's multirun.yaml.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:run_dir,runs/sweep_${now:%Y-%m-%d_%H-%M-%S}}
    subdir: ${hydra.job.num}
